//! Which server a trainer talks to, and which GPUs that server is on.

use crate::Refusal;
use crate::backends::processes::VISIBLE;
use crate::read::{Invocation, LaunchError, Setting, Settings, Value};
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::UsedSetting;

const DEFAULT_PORT: &str = "8000";
const LOCAL_HOSTS: [&str; 5] = ["", "localhost", "127.0.0.1", "0.0.0.0", "[::1]"];
/// Commands that give a program a machine, or a numbering of GPUs, of its own.
const REMOTE_LAUNCHERS: [&str; 5] = ["srun", "ssh", "pdsh", "docker", "kubectl"];
/// More GPUs than any node has.
const NODE_GPUS_MAX: u32 = 1024;

/// Where the trainer looks for its server. Of several, it is the first.
pub(super) struct Address {
    pub is_local: bool,
    /// As it is written, so that one unknown variable equals itself.
    port: String,
}

impl Address {
    pub(super) fn of_rollout(settings: &Settings) -> Self {
        let first = |key: &str| {
            let setting = settings.get(key).or_else(|| settings.get(&format!("{key}.0")));
            setting.and_then(|setting| setting.value.written()).filter(|text| *text != "None")
        };
        let (host, port) = match first("vllm_server_base_url") {
            Some(url) => {
                let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
                let place = rest.split('/').next().unwrap_or_default();
                place.rsplit_once(':').unwrap_or((place, "80"))
            }
            None => (
                first("vllm_server_host").unwrap_or_default(),
                first("vllm_server_port").unwrap_or(DEFAULT_PORT),
            ),
        };
        Self { is_local: LOCAL_HOSTS.contains(&host), port: port.to_owned() }
    }

    /// Whether `server` listens there. One whose arguments cannot be read may.
    pub(super) fn is_of(&self, server: &Invocation) -> bool {
        server.server_flags().map_or(true, |flags| {
            flags.get("port").and_then(|port| port.value.written()).unwrap_or(DEFAULT_PORT)
                == self.port
        })
    }
}

/// Where a server's GPUs are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Elsewhere,
    /// On the trainer's machine, and not among the trainer's GPUs.
    Beside,
    /// Among the trainer's GPUs, but not on that of the rank that sends the weights.
    WithOtherRanks,
    WithSender,
}

impl Place {
    /// The place of a server that takes `gpus`, and that the trainer finds on its own machine.
    pub(super) fn find(
        job: &JobBuilder<'_>,
        server: &Invocation,
        gpus: u32,
    ) -> Result<Self, Refusal> {
        if REMOTE_LAUNCHERS.iter().any(|launcher| server.is_launched_by(launcher)) {
            return Ok(Self::Elsewhere);
        }
        let own = first_gpus(server.environment.get(VISIBLE), gpus)?;
        let trainers = first_gpus(
            job.keys.settings.get(VISIBLE).or(job.keys.environment.get(VISIBLE)),
            job.gpus_per_node().min(job.gpus()),
        )?;
        let sender = if job.sends_from_last_rank { trainers.last() } else { trainers.first() };
        Ok(if sender.is_some_and(|gpu| own.contains(gpu)) {
            Self::WithSender
        } else if trainers.iter().any(|gpu| own.contains(gpu)) {
            Self::WithOtherRanks
        } else {
            Self::Beside
        })
    }

    pub(super) fn is_shared(self) -> bool {
        matches!(self, Self::WithOtherRanks | Self::WithSender)
    }
}

/// The GPUs that a program takes: the first `count` of those that are `visible` to it.
fn first_gpus(visible: Option<&Setting>, count: u32) -> Result<Vec<String>, Refusal> {
    let count = count.min(NODE_GPUS_MAX);
    match visible {
        Some(Setting { value: Value::Text(list), .. }) => {
            Ok(ids(list).take(count as usize).map(str::to_owned).collect())
        }
        Some(Setting { value: Value::Unknown { unknown, .. }, origin }) => {
            let (at, subject) = (origin.clone(), format!("`{VISIBLE}`"));
            Err(LaunchError::Unknown { at, subject, unknown: unknown.clone() }.into())
        }
        _ => Ok((0..count).map(|id| id.to_string()).collect()),
    }
}

/// The items of `0,1`, or of DeepSpeed's `localhost:0,1`.
fn ids(list: &str) -> impl Iterator<Item = &str> {
    let list = list.rsplit(':').next().unwrap_or(list);
    list.split(',').map(str::trim).filter(|id| !id.is_empty())
}

/// How many GPUs the script lets `server` see, if it says.
pub(super) fn visible(server: &Invocation) -> Option<u32> {
    let Value::Text(list) = &server.environment.get(VISIBLE)?.value else { return None };
    ids(list).count().try_into().ok()
}

/// What chooses the GPUs of `server`, as a report shows it.
pub(super) fn setting(server: &Invocation) -> UsedSetting {
    let given = server.environment.get(VISIBLE);
    UsedSetting {
        key: VISIBLE.into(),
        value: given.and_then(|it| it.value.written()).unwrap_or_default().to_owned(),
        origin: Some(given.map_or(&server.origin, |it| &it.origin).clone()),
    }
}
