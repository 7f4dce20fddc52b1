//! The gateways of a run. Each has the sidecar's own scheduler. Only the delays between the parts are simulated.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use fastrand::Rng;
use usher_api::{
    Head,
    request::{Occasion, Writer},
};
use usher_picker::{Config, Disaggregation, Event, Request, RequestId};
use usher_scheduler::{
    Action, Connector, Decision, Finish, Incoming, Pairing, PredictionError, Protocol, RequestState, Rules, State,
    replicas::Age,
};
use usher_wire::Report;

use super::{
    agenda::Agenda,
    happening::{Happening, Message},
    setup::Setup,
};

/// The filter holds a report for at most this long, to send it with others.
const REPORT_DELAY: Duration = Duration::from_millis(10);
/// From one sidecar, through the shared store, to the others.
const STORE_DELAY: Duration = Duration::from_millis(2);
/// The resolution of the sidecar's timers.
const TIMER: Duration = Duration::from_millis(1);
const FIRST_POD: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);

pub fn address_of(pod: usize) -> SocketAddr {
    (Ipv4Addr::from_bits(FIRST_POD.to_bits() + pod as u32), 8000).into()
}

pub fn pod_at(address: &str) -> Option<usize> {
    let ip: Ipv4Addr = address.split_once(':')?.0.parse().ok()?;
    Some((ip.to_bits() - FIRST_POD.to_bits()) as usize)
}

pub type Finished = (RequestId, Arc<RequestState>, Finish);

struct Replica {
    state: State,
    /// When the filter next sends its reports, if that is still ahead.
    reports_leave: Duration,
    alarm: Option<Duration>,
}

pub struct Gateways {
    replicas: Vec<Replica>,
    rules: Rules,
    epoch: Instant,
    rng: Rng,
    pub errors: Vec<(Duration, PredictionError)>,
    /// The requests that have ended, if they are to be kept.
    pub finished: Option<Vec<Finished>>,
}

impl Gateways {
    pub fn new(setup: &Setup) -> Self {
        let mut rng = Rng::with_seed(setup.seed).fork();
        let epoch = Instant::now();
        let has_prefillers = setup.servers.iter().any(|server| server.role.prefills_for_others());
        let pairing = Pairing {
            protocol: Protocol::Vllm,
            connector: Connector::Nixl,
            bootstrap_port: 0,
            engine_ids: BTreeMap::new(),
        };
        let mode = Disaggregation { handover: pairing.protocol.handover(), remote_prefill: setup.remote_prefill };
        let replica = |number: u64| {
            let config =
                Config { disaggregation: has_prefillers.then_some(mode), seed: rng.u64(..), ..setup.picker.clone() };
            let id = (setup.shared_store && setup.replicas > 1).then_some(!number);
            Replica { state: State::new(config, id, epoch), reports_leave: Duration::ZERO, alarm: None }
        };
        let replicas = (0..setup.replicas as u64).map(replica).collect();
        let rules = Rules { pairing: has_prefillers.then(|| pairing.into()), ..Rules::default() };
        Self { replicas, rules, epoch, rng, errors: Vec::new(), finished: None }
    }

    /// With the start of the run by its clock.
    pub fn into_first(mut self) -> (State, Instant) {
        (self.replicas.swap_remove(0).state, self.epoch)
    }

    /// Asks for a verdict, which comes as a [`Happening::Verdict`]. A simulated prompt has no text, so the scheduler
    /// reads a body without it, and is then given the rest of `request`.
    pub fn ask(&mut self, replica: usize, flight: usize, request: Request, agenda: &mut Agenda<Happening>) {
        let now = self.epoch + agenda.now();
        let incoming = Incoming {
            head: Head { method: "POST".into(), path: "/v1/completions".into(), ..Head::default() },
            body: serde_json::json!({"model": request.model.as_deref(), "stream": request.streamed}).to_string().into(),
            ..Incoming::default()
        };
        let mut arrival = self.rules.read(incoming, None, Occasion::default(), now, |_| Ok(Writer::NotOnRecord));
        arrival.tracked.request = Request { generation: arrival.tracked.request.generation, ..request };
        let id = RequestId { origin: replica as u64, serial: flight as u64 };
        let decision = self.replicas[replica].state.arrive(id, arrival, now);
        self.carry_out(replica, agenda);
        if !decision.is_to_wait() {
            deliver(id, decision, agenda);
        }
    }

    /// Sends a report with the filter's next call.
    pub fn report(&mut self, replica: usize, report: Report, agenda: &mut Agenda<Happening>) {
        let leave = &mut self.replicas[replica].reports_leave;
        if *leave < agenda.now() {
            *leave = agenda.now() + REPORT_DELAY.mul_f64(self.rng.f64());
        }
        agenda.plan(*leave - agenda.now(), Happening::Gateway { replica, message: Message::Report(report.into()) });
    }

    /// Tells a scheduler at once of something that is not a request.
    pub fn tell(&mut self, replica: usize, event: Event, agenda: &mut Agenda<Happening>) {
        self.receive(replica, Message::Event(event.into()), agenda);
    }

    pub fn receive(&mut self, replica: usize, message: Message, agenda: &mut Agenda<Happening>) {
        let now = self.epoch + agenda.now();
        let Replica { state, alarm, .. } = &mut self.replicas[replica];
        match message {
            Message::Event(event) => state.tell(*event, now),
            Message::Report(report) => {
                state.report(RequestId { origin: replica as u64, serial: report.id }, &report, now)
            }
            Message::Batch(batch) => _ = state.receive(Arc::unwrap_or_clone(batch), Age::Fresh, now),
            Message::Alarm if alarm.take_if(|alarm| *alarm <= agenda.now()).is_none() => return,
            Message::Alarm => {
                state.tick(now);
                self.carry_out(replica, agenda);
                return self.set_alarm(replica, agenda);
            }
        }
        self.carry_out(replica, agenda);
    }

    fn carry_out(&mut self, replica: usize, agenda: &mut Agenda<Happening>) {
        for action in self.replicas[replica].state.actions().collect::<Vec<_>>() {
            match action {
                Action::Deliver(id, decision) => deliver(id, decision, agenda),
                Action::ResetAlarm => self.set_alarm(replica, agenda),
                Action::Finished(id, tracked, finish) => {
                    self.errors.extend(tracked.prediction_error(&finish).map(|it| (tracked.arrived - self.epoch, it)));
                    self.finished.iter_mut().for_each(|all| all.push((id, tracked.clone(), finish)));
                }
                Action::SendBatch => {
                    let batch = Arc::new(self.replicas[replica].state.take_batch(self.epoch + agenda.now()));
                    for other in (0..self.replicas.len()).filter(|&other| other != replica) {
                        agenda.plan(
                            STORE_DELAY,
                            Happening::Gateway { replica: other, message: Message::Batch(batch.clone()) },
                        );
                    }
                    self.set_alarm(replica, agenda);
                }
                _ => {}
            }
        }
    }

    fn set_alarm(&mut self, replica: usize, agenda: &mut Agenda<Happening>) {
        let now = self.epoch + agenda.now();
        let Replica { state, alarm, .. } = &mut self.replicas[replica];
        if let Some(after) = state.set_alarm().map(|deadline| deadline.saturating_duration_since(now).max(TIMER))
            && alarm.is_none_or(|alarm| agenda.now() + after < alarm)
        {
            *alarm = Some(agenda.now() + after);
            agenda.plan(after, Happening::Gateway { replica, message: Message::Alarm });
        }
    }
}

fn deliver(id: RequestId, decision: Decision, agenda: &mut Agenda<Happening>) {
    agenda.plan(Duration::ZERO, Happening::Verdict { flight: id.serial as usize, verdict: decision.into_verdict() });
}
