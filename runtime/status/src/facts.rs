//! The versions and settings that the processes of a job should have in common.

use std::collections::BTreeMap;

/// A value for each name. `None` stands for a fact that a process lacks.
pub type Facts = BTreeMap<String, Option<String>>;

const PREFIXES: [&str; 3] = ["HOCKET_", "NCCL_", "FI_"];
/// These variables would let a reader join the job, or are meant to differ between its processes.
const UNTOLD: [&str; 9] = [
    "HOCKET_ID",
    "HOCKET_SECRET",
    "HOCKET_ROOT",
    "HOCKET_RENDEZVOUS",
    "NCCL_COMM_ID",
    "HOCKET_RANK",
    "HOCKET_LOCAL_RANK",
    "HOCKET_WORKER",
    "HOCKET_VIRTUAL_HOST",
];

pub fn of_this_process() -> Facts {
    let text = |it: std::ffi::OsString| it.to_string_lossy().into_owned();
    let variables = std::env::vars_os().map(|(name, value)| (text(name), Some(text(value))));
    let is_told = |(name, _): &(String, _)| {
        PREFIXES.iter().any(|it| name.starts_with(it)) && !UNTOLD.contains(&name.as_str())
    };
    let driver = std::fs::read_to_string("/sys/module/nvidia/version").ok();
    let versions = [
        ("Hocket's version".into(), Some(env!("CARGO_PKG_VERSION").into())),
        ("NVIDIA's driver".into(), driver.map(|it| it.trim().into())),
    ];
    variables.filter(is_told).chain(versions).collect()
}

pub fn value<'a>(facts: &'a Facts, name: &str) -> Option<&'a String> {
    facts.get(name)?.as_ref()
}

/// The facts in which `own` differs from `other`. In a healthy job, an answer therefore has none.
pub fn differing(own: &Facts, other: &Facts) -> Facts {
    let names = own.keys().chain(other.keys()).filter(|it| value(own, it) != value(other, it));
    names.map(|name| (name.clone(), value(own, name).cloned())).collect()
}
