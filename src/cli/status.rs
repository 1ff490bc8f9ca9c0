//! `hocket status`.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use clap::Args;
use hocket::Error;
use hocket_status::{NCCL_ADDRESS, USUAL_ADDRESS, parse_address};
use itertools::Itertools;
use serde_json::json;

use super::flags::seconds;
use super::output::Report;

#[derive(Args)]
pub struct Status {
    /// Where the job listens [default: localhost:28029, and then localhost:28028]
    #[arg(value_name = "HOST:PORT", env = "HOCKET_STATUS", value_parser = parse_address)]
    address: Option<SocketAddr>,
    /// How long to wait for a process that does not answer
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = seconds)]
    timeout: Duration,
    /// Do not cut long lists short
    #[arg(long)]
    verbose: bool,
}

impl Status {
    pub fn run(&self) -> Result<Report, Error> {
        let addresses = self.address.map_or(vec![USUAL_ADDRESS, NCCL_ADDRESS], |it| vec![it]);
        for &address in &addresses {
            let status = match hocket_status::ask(address, self.timeout) {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => continue,
                Err(error) => return Err(Error::System(format!("cannot ask {address}: {error}"))),
                Ok(status) => status,
            };
            let fault = || Error::System("some ranks have failed or do not answer".into());
            let report = Report::new(status.text(self.verbose), json!(status));
            return Ok(Report { fault: (!status.is_healthy()).then(fault), ..report });
        }
        Err(Error::Usage(format!("no job listens at {}", addresses.iter().join(" or "))))
    }
}
