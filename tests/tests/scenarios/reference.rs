//! Every rule has an example, and `docs/rules.md` shows what the rules and examples say today.

use std::path::Path;

use shardlock_check::{Example, Side};
use shardlock_core::Rule;

const BEGIN: &str = "<!-- generated: UPDATE_DOCS=1 cargo test --test scenarios -->\n";
const END: &str = "<!-- end of generated text -->\n";

#[test]
fn every_rule_has_a_failing_and_a_passing_example() {
    for &rule in Rule::ALL {
        let example = Example::of(rule).unwrap();
        assert_eq!(example.run(Side::Failing).unwrap().map(|refusal| refusal.rule), Some(rule));
        assert_eq!(example.run(Side::Passing).unwrap(), None, "{rule}");
    }
}

#[test]
fn the_reference_is_current() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/rules.md");
    let page = std::fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
    let (head, tail) = (page.split_once(BEGIN).unwrap().0, page.split_once(END).unwrap().1);
    let rows: String = Rule::ALL.iter().map(row).collect();
    let sections: String = Rule::ALL.iter().map(section).collect();
    let table = "| Rule | Refuses | If nothing stops it |\n|---|---|---|";
    let current = format!("{head}{BEGIN}\n{table}\n{rows}{sections}\n{END}{tail}");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, current).unwrap();
    } else {
        assert!(page == current, "docs/rules.md is out of date: run this with UPDATE_DOCS=1");
    }
}

fn row(rule: &Rule) -> String {
    format!("| [`{rule}`](#{rule}) | {} | {} |\n", rule.summary(), rule.consequence())
}

fn section(rule: &Rule) -> String {
    let example = Example::of(*rule).unwrap();
    let refusal = example.run(Side::Failing).unwrap().unwrap();
    format!(
        "\n## {rule}\n\n{}\n\nTo fix it: {}.\n\n```diff\n{}```\n\nFails {}: {}.\n",
        rule.explanation(),
        rule.advice(),
        example.diff(),
        refusal.place(),
        refusal.message,
    )
}
