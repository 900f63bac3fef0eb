//! The machine's fast tests. They are one binary because mutation testing builds it for every mutant.

#![cfg(test)]

mod generations;
mod journal;
mod ledger;
mod messages;
mod pauses;
mod resumes;
mod roles;
mod schedules;
mod support;
mod swarm;
mod tickets;
mod training;
mod words;
