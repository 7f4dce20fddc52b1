//! The gateways of a run: a real picker each, the filter's batches of reports, and the store between them.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use fastrand::Rng;
use foldhash::HashMap;
use usher_picker::{
    Directions, Disaggregation, Effect, Endpoint, Event, Generation, Handover, Picker, RANKED, Request, RequestId,
    Role, cache::Tag,
};

use super::{
    agenda::Agenda,
    happening::{Happening, Message, Prefiller, Verdict},
    setup::Setup,
};

/// The filter holds a report for at most this long, to send it with others.
const BATCH: Duration = Duration::from_millis(10);
/// From one picker, through the shared store, to the others.
const STORE: Duration = Duration::from_millis(4);
/// The resolution of the sidecar's timers.
const TIMER: Duration = Duration::from_millis(1);
const FIRST_POD: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);

pub fn address_of(pod: usize) -> SocketAddr {
    (Ipv4Addr::from_bits(FIRST_POD.to_bits() + pod as u32), 8000).into()
}

fn pod_at(address: SocketAddr) -> usize {
    match address {
        SocketAddr::V4(address) => (address.ip().to_bits() - FIRST_POD.to_bits()) as usize,
        SocketAddr::V6(_) => 0,
    }
}

pub fn id_of(replica: usize, flight: usize) -> RequestId {
    RequestId { origin: replica as u64, serial: flight as u64 }
}

/// The name under which other replicas know a request's prefill.
fn prefill_of(id: RequestId) -> RequestId {
    RequestId { origin: !id.origin, ..id }
}

struct Replica {
    picker: Picker,
    /// When the filter next sends its reports, if that is still ahead.
    batch_leaves: Duration,
    alarm: Option<Duration>,
}

pub struct Gateways {
    replicas: Vec<Replica>,
    /// The requests that await their verdicts, as other replicas would be told of them.
    undecided: HashMap<RequestId, Request>,
    roles: Vec<Role>,
    has_store: bool,
    epoch: Instant,
    rng: Rng,
}

impl Gateways {
    pub fn new(setup: &Setup) -> Self {
        let mut rng = Rng::with_seed(setup.seed).fork();
        let roles: Vec<_> = setup.servers.iter().map(|server| server.role).collect();
        let mode = Disaggregation { handover: Handover::InTurn, remote_prefill: setup.remote_prefill };
        let disaggregation = roles.iter().any(|role| role.prefills_for_others()).then_some(mode);
        let replica = |_| Replica {
            picker: Picker::new(usher_picker::Config { disaggregation, seed: rng.u64(..), ..setup.picker.clone() }),
            batch_leaves: Duration::ZERO,
            alarm: None,
        };
        let replicas = (0..setup.replicas).map(replica).collect();
        Self {
            replicas,
            undecided: HashMap::default(),
            roles,
            has_store: setup.shared_store,
            epoch: Instant::now(),
            rng,
        }
    }

    pub fn set_pool(&mut self, pods: &[usize], agenda: &mut Agenda<Happening>) {
        let roles = self.roles.clone();
        let endpoint = |&pod| Endpoint {
            name: format!("pod-{pod}").into(),
            address: address_of(pod),
            incarnation: 0,
            role: roles[pod],
        };
        for replica in 0..self.replicas.len() {
            self.tell(replica, Event::Endpoints(pods.iter().map(endpoint).collect()), agenda);
        }
    }

    /// Asks for a verdict, which comes as a [`Happening::Verdict`].
    pub fn ask(&mut self, replica: usize, flight: usize, request: Request, agenda: &mut Agenda<Happening>) {
        let id = id_of(replica, flight);
        let request = Request { generation: Generation::Single, ..request };
        self.undecided.insert(id, request.clone());
        self.tell(replica, Event::Arrive { id, request }, agenda);
    }

    /// Sends an event with the filter's next batch.
    pub fn report(&mut self, replica: usize, input: Event, agenda: &mut Agenda<Happening>) {
        let leaves = &mut self.replicas[replica].batch_leaves;
        if *leaves < agenda.now() {
            *leaves = agenda.now() + BATCH.mul_f64(self.rng.f64());
        }
        let (delay, input) = (*leaves - agenda.now(), input);
        match input {
            Event::FirstByte { id, .. } => self.share(replica, delay, Event::FirstByte { id, after: None }, agenda),
            Event::End { id, outcome, .. } => self.share(replica, delay, Event::End { id, outcome }, agenda),
            Event::Prefilled { id, outcome, .. } => {
                self.share(replica, delay, Event::End { id: prefill_of(id), outcome }, agenda)
            }
            _ => {}
        }
        agenda.plan(delay, Happening::Gateway(Message::Input { replica, input }));
    }

    pub fn receive(&mut self, message: Message, agenda: &mut Agenda<Happening>) {
        match message {
            Message::Input { replica, input } => self.tell(replica, input, agenda),
            Message::Alarm { replica } => {
                if self.replicas[replica].alarm.take_if(|alarm| *alarm <= agenda.now()).is_some() {
                    self.tell(replica, Event::Tick, agenda);
                }
            }
        }
    }

    /// Hands an event to a picker at once.
    pub fn tell(&mut self, replica: usize, input: Event, agenda: &mut Agenda<Happening>) {
        let now = self.epoch + agenda.now();
        let outputs: Vec<_> = self.replicas[replica].picker.handle(input, now).collect();
        for output in outputs {
            let (id, verdict) = match output {
                Effect::Route { id, pick } => {
                    let Some(request) = self.undecided.remove(&id) else { continue };
                    let adopt = |id, address, rank| Event::Adopt {
                        id,
                        address,
                        request: Request { rank, ..request.clone() },
                        is_remote: true,
                    };
                    let prefiller = pick.prefiller.map(|it| {
                        self.share(
                            replica,
                            Duration::ZERO,
                            adopt(prefill_of(id), it.candidate.address, it.directions.rank),
                            agenda,
                        );
                        Prefiller { pod: pod_at(it.candidate.address), pin: it.directions.rank }
                    });
                    let Directions { rank, tagging } = pick.directions;
                    let tag = tagging.and_then(|_| Tag::of(&request.prompt));
                    self.share(replica, Duration::ZERO, adopt(id, pick.candidates[0].address, rank), agenda);
                    if prefiller.is_some() {
                        self.share(replica, Duration::ZERO, Event::FirstByte { id, after: None }, agenda);
                    }
                    let pods = pick.candidates.iter().take(RANKED).map(|candidate| pod_at(candidate.address));
                    (id, Verdict::Route { pods: pods.collect(), pin: rank, tag, prefiller })
                }
                Effect::Refuse { id, refusal } => {
                    self.undecided.remove(&id);
                    (id, Verdict::Refuse { status: refusal.reason.status() })
                }
                _ => continue,
            };
            agenda.plan(Duration::ZERO, Happening::Verdict { flight: id.serial as usize, verdict });
        }

        let Replica { picker, alarm, .. } = &mut self.replicas[replica];
        if let Some(after) = picker.next_deadline().map(|deadline| deadline.saturating_duration_since(now).max(TIMER))
            && alarm.is_none_or(|alarm| agenda.now() + after < alarm)
        {
            *alarm = Some(agenda.now() + after);
            agenda.plan(after, Happening::Gateway(Message::Alarm { replica }));
        }
    }

    fn share(&self, from: usize, delay: Duration, input: Event, agenda: &mut Agenda<Happening>) {
        for replica in (0..self.replicas.len()).filter(|&replica| replica != from && self.has_store) {
            agenda.plan(delay + STORE, Happening::Gateway(Message::Input { replica, input: input.clone() }));
        }
    }
}
