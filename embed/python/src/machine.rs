//! A machine with its names, its scheduler and its journal, which takes transitions as text.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use pyo3::prelude::*;
use shardlock_core::journal::{self, Note, Record};
use shardlock_core::limits::TICKETS_MAX;
use shardlock_core::{Bytes, Holder, Holding, HostCopy, Names, NoPlan, Observed, Part, PartId};
use shardlock_core::{Costs, CustomPhase, PhaseId, Point, PoolId, Spec};
use shardlock_core::{Placement, PlanOptions, ReviseError, SNAPSHOT_BYTES_MAX, Scheduler};
use shardlock_core::{Tick, Ticket, Transition, Vote};

use crate::job::{JobArgument, contradiction};
use crate::{Refusal, bad_input, parse, refusal};

/// A trainer and its engine share their GPUs.
const POOL: PoolId = PoolId(0);

/// Who holds how many bytes, and since when.
type HeldBytes = (String, u64, Option<String>);

#[pyclass(module = "shardlock._native")]
pub(crate) struct Machine {
    machine: shardlock_core::Machine,
    names: Names,
    scheduler: Scheduler,
    ticket: Option<Ticket>,
    /// Tickets that are open while others are begun, oldest first.
    suspended: VecDeque<Ticket>,
    /// What the journal has yet to be given, once there is one.
    records: Option<Vec<u8>>,
    step: u64,
    /// What brought each holder to the GPU, and in which step.
    arrivals: HashMap<Holder, (Transition, u64)>,
}

#[pymethods]
impl Machine {
    #[new]
    fn new(job: JobArgument) -> PyResult<Self> {
        let (spec, names) = job.resolve()?;
        let machine = shardlock_core::Machine::new(spec).map_err(|e| contradiction(e, &names))?;
        let scheduler = on_demand(&machine).map_err(bad_input)?;
        Ok(Self::at_rest(machine, names, scheduler))
    }

    /// A copy with no journal, on which to try transitions.
    fn fork(&self) -> Self {
        Self::at_rest(self.machine.clone(), self.names.clone(), self.scheduler.clone())
    }

    fn revise(&mut self, job: JobArgument) -> PyResult<()> {
        let (spec, names) = job.resolve()?;
        if (&spec, &names) == (self.machine.spec(), &self.names) {
            return Ok(());
        }
        self.machine.revise(spec).map_err(|error| match error {
            ReviseError::Spec(error) => contradiction(error, &names),
            other => bad_input(other),
        })?;
        self.names = names;
        if let Some(records) = &mut self.records {
            let mut buffer = vec![0; SNAPSHOT_BYTES_MAX];
            let revision = journal::revision(&self.machine, &self.names, &mut buffer);
            records.extend(revision.map_err(bad_input)?);
        }
        Ok(())
    }

    fn forget(&mut self, name: &str) -> PyResult<()> {
        let model = self.part(name)?.model;
        self.machine.forget(model).map_err(bad_input)?;
        self.record(Record::Forget(model))
    }

    fn check(&self, text: &str) -> PyResult<Option<Refusal>> {
        let violation = self.machine.check(parse(&self.names, text)?).err();
        Ok(violation.map(|violation| refusal(&self.names, violation)))
    }

    fn begin(&mut self, text: &str) -> PyResult<Option<Refusal>> {
        let transition = parse(&self.names, text)?;
        if self.ticket.is_some() {
            return Err(bad_input("another transition is under way"));
        }
        match self.machine.begin(transition) {
            Ok(ticket) => {
                self.ticket = Some(ticket);
                self.record(Record::Begin(transition)).map(|()| None)
            }
            Err(violation) => self
                .record(Record::Refused(transition))
                .map(|()| Some(refusal(&self.names, violation))),
        }
    }

    fn end(&mut self, how: &str) -> PyResult<()> {
        let Some(open) = self.ticket.take() else { return Ok(()) };
        let ticket = open.serial();
        let transition = open.effects().transition();
        let now = self.machine.now();
        let observed = Observed::Nothing;
        let (outcome, record) = match how {
            "commit" => (self.machine.commit(open, observed), Record::Commit { ticket, observed }),
            "cancel" => (self.machine.cancel(open), Record::Cancel { ticket }),
            _ => (self.machine.fail(open), Record::Fail { ticket }),
        };
        self.note_arrivals(transition, now);
        outcome.map_err(bad_input)?;
        self.record(record)
    }

    /// Leaves the ticket open, with its peak charged, so that another can be begun beside it.
    fn suspend(&mut self) {
        self.suspended.extend(self.ticket.take());
    }

    /// Goes back to the oldest suspended ticket, so that it can be ended.
    fn resume(&mut self) -> PyResult<()> {
        if self.ticket.is_some() {
            return Err(bad_input("another transition is under way"));
        }
        self.ticket = self.suspended.pop_front();
        Ok(())
    }

    /// Whether the machine has no room for another ticket.
    fn is_full(&self) -> bool {
        self.suspended.len() >= TICKETS_MAX
    }

    fn witness(&mut self, text: &str) -> PyResult<()> {
        let transition = parse(&self.names, text)?;
        let now = self.machine.now();
        // The caller has the verdict from `check`.
        let _ = self.machine.witness(transition);
        self.note_arrivals(transition, now);
        self.record(Record::Witness(transition))
    }

    /// Each part that the open ticket moves, with whether the GPU and the host hold it afterwards.
    fn moves(&self) -> Vec<(String, bool, bool)> {
        let changes = self.ticket.iter().flat_map(|ticket| ticket.effects().changes());
        let moved = changes.filter(|it| {
            it.takes_card() || it.frees_card() || it.from.absent_chunks != it.to.absent_chunks
        });
        let name = |part| self.names.show(part).to_string();
        moved.map(|c| (name(&c.part), c.to.card.is_some(), c.to.host.is_some())).collect()
    }

    /// How many chunks of `part` are away, if some of it is on the GPU.
    fn absent_chunks(&self, part: &str) -> PyResult<u16> {
        Ok(self.machine.part(self.part(part)?).absent_chunks)
    }

    /// What a node's host holds.
    fn host_bytes(&self) -> u64 {
        self.machine.host_bytes(POOL).0
    }

    /// What the GPU holds.
    fn gpu_bytes(&self) -> u64 {
        self.machine.gpu_bytes(POOL).0
    }

    fn placement(&self, part: &str) -> PyResult<&'static str> {
        Ok(match self.machine.part(self.part(part)?).placement() {
            Placement::Meta => "meta",
            Placement::Cpu(HostCopy::Shard) => "host",
            Placement::Cpu(_) => "host-whole",
            Placement::ShardedGpu => "card",
            Placement::FullGpu => "card-whole",
        })
    }

    /// What the GPU holds, and what the host holds.
    fn holdings(&self) -> (Vec<HeldBytes>, Vec<HeldBytes>) {
        let share = |holding: Holding, on_gpu: bool| {
            let arrival = self.arrivals.get(&holding.holder).filter(|_| on_gpu);
            let since = arrival.map(|(t, step)| format!("`{}` in step {step}", self.names.show(t)));
            (self.names.show(&holding.holder).to_string(), holding.bytes.0, since)
        };
        let gpu = self.machine.gpu_holdings(POOL);
        let host = self.machine.host_holdings(POOL);
        (gpu.map(|h| share(h, true)).collect(), host.map(|h| share(h, false)).collect())
    }

    /// Whether `engine`, once awake, could generate with the weights that it has.
    fn is_current(&self, engine: &str) -> PyResult<bool> {
        let engine = self.part(engine)?.model;
        let mut trial = self.machine.unbounded();
        // It is refused only if the engine is awake already.
        let _ = trial.apply(Transition::wake(engine));
        Ok(trial.check(Transition::Generate(engine)).is_ok())
    }

    /// Plans `cycle`, and returns what one round moves. With no plan, moves are made on demand.
    fn plan(&mut self, cycle: Vec<String>, unbroken: u64) -> PyResult<Option<u64>> {
        let cycle =
            cycle.iter().map(|text| parse(&self.names, text)).collect::<PyResult<Vec<_>>>()?;
        let mut options = PlanOptions::default();
        options.unbroken = unbroken;
        match Scheduler::plan(&self.machine, &cycle, &options) {
            Ok(scheduler) => self.scheduler = scheduler,
            Err(_) => {
                self.scheduler = on_demand(&self.machine).map_err(bad_input)?;
                return Ok(None);
            }
        }
        Ok(Some(self.scheduler.traffic().total().0))
    }

    /// The plan's next move before the work at `slot`.
    fn planned_move(&self, slot: usize) -> Option<String> {
        let next = self.scheduler.next_move_to(&self.machine, Point::Before(slot));
        next.map(|next| self.names.show(&next).to_string())
    }

    /// The next move that lets `work` run, with `spare` bytes beside it where that is possible.
    fn move_for(&self, work: &str, spare: u64) -> PyResult<Option<String>> {
        let mut spec = self.machine.spec().clone();
        for Costs { forward, sync, generate, .. } in spec.models.iter_mut().map(|m| &mut m.costs) {
            for cost in [forward, sync, generate] {
                cost.buffers += Bytes(spare);
            }
        }
        self.move_under(spec, parse(&self.names, work)?)
    }

    /// The next move that puts all of `parts` on the GPU, likewise.
    fn move_to_hold(&self, parts: Vec<String>, spare: u64) -> PyResult<Option<String>> {
        let reads = parts.iter().map(|part| self.part(part)).collect::<PyResult<_>>()?;
        let mut phase = CustomPhase::default();
        phase.reads = reads;
        phase.cost.working = Bytes(spare);
        let mut spec = self.machine.spec().clone();
        spec.phases = [phase].into();
        self.move_under(spec, Transition::Run(PhaseId(0)))
    }

    fn open_journal(&mut self) -> PyResult<()> {
        let mut buffer = vec![0; SNAPSHOT_BYTES_MAX];
        let opening = journal::open(&self.machine, &self.names, &mut buffer).map_err(bad_input)?;
        self.records = Some(opening.to_vec());
        Ok(())
    }

    fn take_records(&mut self) -> Vec<u8> {
        self.records.as_mut().map(std::mem::take).unwrap_or_default()
    }

    fn next_step(&mut self) -> PyResult<()> {
        self.step = self.step.saturating_add(1);
        self.record(Record::Step(self.step))
    }

    fn note_observer(&mut self) -> PyResult<()> {
        self.record(Record::Note(Note::Observer))
    }

    fn note_collective(&mut self, text: &str) -> PyResult<()> {
        self.record(Record::Note(Note::Collective(parse(&self.names, text)?)))
    }

    fn note_time(&mut self, microseconds: u64) -> PyResult<()> {
        self.record(Record::Note(Note::Took { microseconds }))
    }

    fn note_peaks(&mut self, allocated: u64, reserved: u64, used: u64) -> PyResult<()> {
        let [allocated, reserved, used] = [allocated, reserved, used].map(Bytes);
        self.record(Record::Note(Note::Peaks { allocated, reserved, used }))
    }

    fn note_gpu_size(&mut self, bytes: u64) -> PyResult<()> {
        self.record(Record::Note(Note::GpuSize(Bytes(bytes))))
    }

    fn note_out_of_memory(&mut self, during: Option<&str>) -> PyResult<()> {
        let during = during.map(|text| parse(&self.names, text)).transpose()?;
        self.record(Record::Note(Note::OutOfMemory(during)))
    }

    /// A vote for doing `label` next, which with `history` also stands for all that came before.
    fn vote(&self, label: &str, history: bool) -> Vec<u8> {
        // No rule refuses a `trim`, so its vote differs only with the history.
        let past = history.then(|| self.machine.vote(Transition::Trim).to_bytes());
        let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one((label, past));
        digest.to_le_bytes().into_iter().chain([u8::MAX]).collect()
    }

    fn tally(&self, votes: Vec<[u8; Vote::BYTES]>) -> Option<Refusal> {
        let outcome = Vote::tally(votes.into_iter().map(Vote::from_bytes));
        outcome.err().map(|violation| refusal(&self.names, violation))
    }
}

impl Machine {
    fn at_rest(machine: shardlock_core::Machine, names: Names, scheduler: Scheduler) -> Self {
        Self {
            machine,
            names,
            scheduler,
            ticket: None,
            suspended: VecDeque::new(),
            records: None,
            step: 0,
            arrivals: HashMap::new(),
        }
    }

    fn part(&self, text: &str) -> PyResult<PartId> {
        let target = self.names.parse_target(text).map_err(bad_input)?;
        Ok(target.model.part(target.part.unwrap_or(Part::Weights)))
    }

    fn move_under(&self, spec: Spec, work: Transition) -> PyResult<Option<String>> {
        let mut trial = self.machine.clone();
        trial.revise(spec).map_err(bad_input)?;
        let next = self.scheduler.next_move_outside(&trial, work);
        Ok(next.map(|next| self.names.show(&next).to_string()))
    }

    fn record(&mut self, record: Record) -> PyResult<()> {
        if let Some(records) = &mut self.records {
            let mut buffer = [0; journal::RECORD_BYTES_MAX];
            records.extend(record.encode(&mut buffer).map_err(bad_input)?);
        }
        Ok(())
    }

    fn note_arrivals(&mut self, transition: Transition, now: Tick) {
        for holding in self.machine.gpu_holdings(POOL).filter(|holding| holding.since == Some(now))
        {
            self.arrivals.insert(holding.holder, (transition, self.step));
        }
    }
}

fn on_demand(machine: &shardlock_core::Machine) -> Result<Scheduler, NoPlan> {
    // With no limits, nothing is ever planned to leave.
    Scheduler::plan(&machine.unbounded(), &[], &PlanOptions::default())
}
