//! From the `[phases]` tables to the machine's custom phases.

use shardlock_core::{Allocator, CustomPhase, Names, Spec};
use shardlock_model::layout;

use crate::error::{JobError, Key};
use crate::file::{JobFile, PhaseTable};
use crate::range::Range;
use crate::schedule::reader::Reader;

pub(crate) fn add(
    file: &JobFile,
    names: &mut Names,
    specs: &mut Range<Spec>,
) -> Result<(), JobError> {
    for (name, table) in &file.phases {
        let key = Key::of(["phases", name]);
        names
            .add_phase(name)
            .map_err(|error| key.error(format!("cannot add the phase {name:?}: {error}")))?;
        for spec in [&mut specs.low, &mut specs.high] {
            let phase = phase(table, &key, &Reader { spec, names })?;
            spec.phases.push(phase).map_err(|_| key.error("there are too many phases"))?;
        }
    }
    Ok(())
}

fn phase(table: &PhaseTable, key: &Key, reader: &Reader<'_>) -> Result<CustomPhase, JobError> {
    let spec = reader.spec;
    let reads = reader.parts(&table.reads, &key.name("reads"))?;
    let writes = reader.parts(&table.writes, &key.name("writes"))?;
    let mut phase = CustomPhase::new(reads, writes);
    phase.host_reads = reader.parts(&table.host_reads, &key.name("host_reads"))?;
    // It runs where the first part that it names is.
    let mut parts = writes.iter().chain(reads.iter()).chain(phase.host_reads.iter());
    let first = parts.find_map(|id| spec.model(id.model));
    phase.pool = first.map(|model| model.pool).unwrap_or_default();
    phase.cost.working = table.memory.unwrap_or_default().0;
    if spec.pools.iter().all(|pool| pool.allocator == Allocator::Exact) {
        phase.cost.buffers = layout::phase_buffers(spec, &phase);
    }
    Ok(phase)
}
