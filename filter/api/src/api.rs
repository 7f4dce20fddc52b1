//! The kinds of request that a model server takes.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
    Responses,
    Messages,
    /// An engine's own route for generating, which follows none of the four above.
    Generate,
    /// The same, with OpenAI's `stream_options`.
    GenerateChoices,
    /// The same, with a prompt of token ids and its limits under `sampling_params`.
    Tokens,
    /// The engine runs a prompt, and may cache it, but no other pod can take a part of the work.
    Prompt,
    /// Any other work for the engine, such as a rerank or a transcription.
    #[default]
    Opaque,
    /// The same, and the server keeps the job or its files under the id of its response.
    Media,
    /// The server answers without its engine.
    Auxiliary,
}
