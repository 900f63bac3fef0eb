//! The cursor, on blocks that no job file would hold.

use shardlock_core::*;

use crate::support::*;

/// How many transitions `ops` give in step 1.
fn count(ops: &[Op]) -> usize {
    let machine = Job::new().machine;
    let mut cursor = Cursor::default();
    (0..).take_while(|_| cursor.next(ops, 1, &machine).unwrap() != Next::Done).count()
}

#[test]
fn a_loop_with_nothing_to_do_ends_at_once_and_the_loops_around_it_go_on() {
    let repeat = |times| Op::Begin(Block::Repeat(times));
    let trim = Op::Do(Transition::Trim);
    let skipped = [Op::Begin(Block::Every(2)), trim, Op::End];
    let idle = [&[repeat(u32::MAX); 2][..], &skipped, &[Op::End; 2]].concat();
    assert_eq!(count(&idle), 0);
    let busy = [repeat(2), trim, Op::End];
    assert_eq!(count(&[&[repeat(3)][..], &idle, &busy, &idle, &[Op::End]].concat()), 6);
}
