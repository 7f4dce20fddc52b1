//! The gateways of a run: a real picker each, the filter's batches of reports, and the store between them.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use fastrand::Rng;
use foldhash::HashMap;
use usher_picker::{
    Adopted, Directions, Disaggregation, Effect, Endpoint, Event, Generation, Handover, Input, Lineage, Output, Picker,
    RANKED, Request, RequestDetails, RequestId, kv::Tag,
};

use super::{
    agenda::Agenda,
    happening::{Happening, Message, Prefiller, Verdict},
    setup::Setup,
    world::World,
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
    undecided: HashMap<RequestId, (Adopted, Directions, Option<Prefiller>, Lineage)>,
    has_store: bool,
    epoch: Instant,
    rng: Rng,
}

impl Gateways {
    pub fn new(setup: &Setup) -> Self {
        let mut rng = Rng::with_seed(setup.seed).fork();
        let replica = |_| Replica {
            picker: Picker::new(setup.picker.clone(), rng.u64(..)),
            batch_leaves: Duration::ZERO,
            alarm: None,
        };
        let replicas = (0..setup.replicas).map(replica).collect();
        Self { replicas, undecided: HashMap::default(), has_store: setup.shared_store, epoch: Instant::now(), rng }
    }

    pub fn set_roles(&mut self, world: &World, agenda: &mut Agenda<Happening>) {
        let roles: Vec<_> = world.servers.iter().zip(0..).map(|(server, pod)| (address_of(pod), server.role)).collect();
        let mode = Disaggregation { handover: Handover::InTurn, remote_prefill: world.remote_prefill };
        for replica in (0..self.replicas.len()).filter(|_| roles.iter().any(|(_, role)| role.prefills_for_others())) {
            self.tell(replica, Input::Disaggregate(mode), agenda);
            self.tell(replica, Input::Roles(roles.clone()), agenda);
        }
    }

    pub fn set_pool(&mut self, pods: &[usize], agenda: &mut Agenda<Happening>) {
        let endpoint = |&pod| Endpoint { name: format!("pod-{pod}").into(), address: address_of(pod), incarnation: 0 };
        for replica in 0..self.replicas.len() {
            self.tell(replica, Event::Pool(pods.iter().map(endpoint).collect()), agenda);
        }
    }

    /// Asks for a verdict, which comes as a [`Happening::Verdict`].
    pub fn ask(&mut self, replica: usize, flight: usize, request: Request, agenda: &mut Agenda<Happening>) {
        let id = id_of(replica, flight);
        let load = Adopted { prompt: request.prompt.clone(), body_bytes: request.body_bytes, remote: true };
        self.undecided
            .insert(id, (load, Directions::default(), None, Lineage { session: None, priority: request.priority }));
        let mut details = RequestDetails::default();
        details.generation = Generation::Single;
        self.tell(replica, Input::Arrive { id, request, details }, agenda);
    }

    /// Sends an event with the filter's next batch.
    pub fn report(&mut self, replica: usize, input: impl Into<Input>, agenda: &mut Agenda<Happening>) {
        let leaves = &mut self.replicas[replica].batch_leaves;
        if *leaves < agenda.now() {
            *leaves = agenda.now() + BATCH.mul_f64(self.rng.f64());
        }
        let (delay, input) = (*leaves - agenda.now(), input.into());
        match input {
            Input::Event(Event::FirstByte { id, .. }) => {
                self.share(replica, delay, Event::FirstByte { id, after: None }.into(), agenda)
            }
            Input::CalledTool { .. } => self.share(replica, delay, input.clone(), agenda),
            Input::End { id, outcome, .. } => self.share(replica, delay, Event::End { id, outcome }.into(), agenda),
            Input::Prefilled { id, outcome, .. } => {
                self.share(replica, delay, Event::End { id: prefill_of(id), outcome }.into(), agenda)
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
    pub fn tell(&mut self, replica: usize, input: impl Into<Input>, agenda: &mut Agenda<Happening>) {
        let now = self.epoch + agenda.now();
        let outputs: Vec<_> = self.replicas[replica].picker.process(input.into(), now).collect();
        for output in outputs {
            let (id, verdict) = match output {
                Output::Directions { id, directions } => {
                    self.undecided.entry(id).and_modify(|undecided| undecided.1 = directions);
                    continue;
                }
                Output::Prefiller { id, prefiller } => {
                    let Some((load, _, noted, lineage)) = self.undecided.get_mut(&id) else { continue };
                    let (address, rank) = (prefiller.candidate.address, prefiller.directions.rank);
                    let (load, lineage) = (load.clone(), *lineage);
                    *noted = Some(Prefiller { pod: pod_at(address), pin: rank });
                    self.share(
                        replica,
                        Duration::ZERO,
                        Input::Adopt { id: prefill_of(id), address, load, rank, lineage },
                        agenda,
                    );
                    continue;
                }
                Output::Effect(Effect::Route { id, pick }) => {
                    let Some((load, Directions { rank, tagging, .. }, prefiller, lineage)) = self.undecided.remove(&id)
                    else {
                        continue;
                    };
                    let (address, tag) = (pick.candidates[0].address, tagging.and_then(|_| Tag::of(&load.prompt)));
                    self.share(replica, Duration::ZERO, Input::Adopt { id, address, load, rank, lineage }, agenda);
                    if prefiller.is_some() {
                        self.share(replica, Duration::ZERO, Event::FirstByte { id, after: None }.into(), agenda);
                    }
                    let pods = pick.candidates.iter().take(RANKED).map(|candidate| pod_at(candidate.address));
                    (id, Verdict::Route { pods: pods.collect(), pin: rank, tag, prefiller })
                }
                Output::Effect(Effect::Refuse { id, refusal }) => {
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

    fn share(&self, from: usize, delay: Duration, input: Input, agenda: &mut Agenda<Happening>) {
        for replica in (0..self.replicas.len()).filter(|&replica| replica != from && self.has_store) {
            agenda.plan(delay + STORE, Happening::Gateway(Message::Input { replica, input: input.clone() }));
        }
    }
}
