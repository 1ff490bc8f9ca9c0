//! The commands that a client can send. Each is one line, in any case.

use std::time::Duration;

/// The version of the protocol of NCCL's RAS.
pub const PROTOCOL: u32 = 2;
/// How long a survey waits for a silent process, unless the client asks for another time.
pub const USUAL_TIMEOUT: Duration = Duration::from_secs(2);
/// This also stands for the timeout of zero, with which NCCL waits for ever.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
pub enum Command {
    Greet,
    Timeout(Duration),
    Format { is_json: bool },
    Status { is_verbose: bool },
    Monitor,
}

impl Command {
    pub fn parse(line: &[u8]) -> Option<Self> {
        let line = str::from_utf8(line).ok()?.to_lowercase();
        Some(match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["client", "protocol", _] => Self::Greet,
            ["timeout", "0"] => Self::Timeout(LONGEST_TIMEOUT),
            ["timeout", seconds] => {
                let timeout = Duration::try_from_secs_f64(seconds.parse().ok()?).ok()?;
                Self::Timeout(timeout.min(LONGEST_TIMEOUT))
            }
            ["set", "format", "text"] => Self::Format { is_json: false },
            ["set", "format", "json"] => Self::Format { is_json: true },
            ["status"] => Self::Status { is_verbose: false },
            ["verbose", "status"] => Self::Status { is_verbose: true },
            ["monitor"] | ["monitor", _] => Self::Monitor,
            _ => return None,
        })
    }
}
