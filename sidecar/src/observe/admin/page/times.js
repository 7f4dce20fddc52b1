// Where the time of one request or of many went, and what would help.

const PARTS = [
  ["waiting in usher", (times) => times.usher_wait_ms],
  ["waiting in the engine", (times) => times.engine_wait_ms],
  ["prefill", (times) => times.prefill_ms - times.cache_miss_ms],
  ["prefill for cache misses", (times) => times.cache_miss_ms],
  ["decoding", (times) => times.decode_ms],
];

const totalMs = (times) => PARTS.reduce((sum, [, part]) => sum + part(times), 0);

function timesView() {
  const [bars, labels] = [0, 1].map(() => PARTS.map((_, index) => element("span", `part${index}`)));
  const advice = element("p");
  const node = element("div", "times", element("div", "parts", ...bars), element("p", "legend", ...labels), advice);
  const draw = (times, sentences) => {
    set(node, "hidden", !times);
    if (!times) return;
    PARTS.forEach(([name, part], index) => {
      bars[index].style.flexGrow = part(times) / (totalMs(times) || 1);
      write(labels[index], `${time(part(times))} ${name}`);
    });
    write(advice, sentences.join(" "));
  };
  return { node, draw };
}
