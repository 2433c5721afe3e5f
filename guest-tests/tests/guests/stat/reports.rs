//! The formats of the report, and flame graphs.

use guest_tests::Result;
use serde_json::Value;

use super::{Checkout, LAPS, count_of, tests};

tests![a_name_stays_text_in_each_format, a_flame_graph_has_paths_and_differences];

const ODD: &str = "odd | <b>&;*x* 7";

fn a_name_stays_text_in_each_format() -> Result {
    let checkout = Checkout::new()?;
    let report = |format| {
        let output = checkout.stat(&format!(
            "--format {format} --inside main --name a\"b -- ./bench odd surroundings"
        ))?;
        assert_eq!(output.stdout().lines().count(), 1, "{output}");
        Ok::<_, guest_tests::Stop>(output.success()?.stderr())
    };
    let table = report("table")?;
    let class = |event| {
        table.lines().find_map(|line| line.trim().strip_prefix(event)?.split_whitespace().next())
    };
    assert_eq!([class("loads"), class("cycles")], [Some("exact"), Some("modelled")], "{table}");
    assert!(table.contains(ODD), "{table}");
    assert!(report("markdown")?.contains(r"| odd \| &lt;b&gt;&amp;;\*x\* 7 |"));
    let json: Value = serde_json::from_str(&report("json")?)?;
    assert_eq!(count_of(&json, ODD, "instructions")?, 2_000_000);
    let bencher: Value = serde_json::from_str(&report("bencher")?)?;
    assert_eq!(bencher["a\"b"]["modelled-cycles"]["value"], json["events"]["cycles"]["user"]);
    Ok(())
}

fn a_flame_graph_has_paths_and_differences() -> Result {
    let checkout = Checkout::new()?;
    checkout.stat("--save base.json --flamegraph one.svg -- ./bench odd thread")?.success()?;
    let graph = checkout.read("one.svg")?;
    assert!(
        graph.contains("<title>odd | &lt;b&gt;&amp;\u{37E}*x*\u{A0}7 (2,000,000 instructions"),
        "{:?}",
        titles(&graph)
    );
    // One call comes from the thread, and the others from `main`, for which `set_up` makes one.
    for count in ["3,000,001", "7,000,032"] {
        assert!(
            graph.contains(&format!("<title>multiply ({count} instructions")),
            "{:?}",
            titles(&graph)
        );
    }
    checkout.build(2 * LAPS)?;
    checkout.stat("--baseline base.json --flamegraph two.svg -- ./bench odd thread")?.success()?;
    let graph = checkout.read("two.svg")?;
    let grown = graph.split("<title>").find(|it| it.starts_with("multiply (6,000,001 "));
    assert!(
        grown.is_some_and(|it| it.contains("; +") && it.contains("fill=\"rgb(255,")),
        "{:?}",
        titles(&graph)
    );
    Ok(())
}

fn titles(graph: &str) -> Vec<&str> {
    graph.split("<title>").skip(1).filter_map(|rest| rest.split('<').next()).collect()
}
