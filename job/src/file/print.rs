//! Writes a job file that reads back the same, with a transition to a line.

use std::fmt;

use toml::Value;

use super::{BlockEntry, Entry, JobFile, ScheduleTable};

impl fmt::Display for JobFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Only an integer past TOML's range fails, and none passes for a valid job.
        let mut tables = toml::Table::try_from(self).unwrap_or_default();
        tables.retain(|key, table| {
            key != "schedule" && table.as_table().is_none_or(|t| !t.is_empty())
        });
        write!(f, "{tables}")?;
        if self.schedule == ScheduleTable::default() {
            return Ok(());
        }
        write!(f, "\n{}", self.schedule)
    }
}

impl fmt::Display for ScheduleTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "[schedule]")?;
        if let Some(rules) = &self.tolerate {
            writeln!(f, "tolerate = {}", Value::from(rules.clone()))?;
        }
        for (key, entries) in [("init", &self.init), ("step", &self.step), ("work", &self.work)] {
            if let Some(entries) = entries {
                write!(f, "{key} = ")?;
                write_list(entries, 0, f)?;
                writeln!(f)?;
            }
        }
        Ok(())
    }
}

fn write_list(entries: &[Entry], indent: usize, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    writeln!(f, "[")?;
    for entry in entries {
        write!(f, "{:indent$}  ", "")?;
        match entry {
            Entry::Do(transition) => write!(f, "{}", Value::from(transition.as_str()))?,
            Entry::Block(block) => write_block(block, indent + 2, f)?,
        }
        writeln!(f, ",")?;
    }
    write!(f, "{:indent$}]", "")
}

fn write_block(block: &BlockEntry, indent: usize, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    write!(f, "{{ ")?;
    for (key, value) in [
        ("repeat", block.repeat.map(Value::from)),
        ("every", block.every.map(Value::from)),
        ("offloaded", block.offloaded.clone().map(Value::from)),
    ] {
        value.map_or(Ok(()), |value| write!(f, "{key} = {value}, "))?;
    }
    for (key, entries) in [("maybe", &block.maybe), ("do", &block.body)] {
        if let Some(entries) = entries {
            write!(f, "{key} = ")?;
            write_list(entries, indent, f)?;
        }
    }
    write!(f, " }}")
}
