//! `hocket compile --emit device`, which writes a device function and its header.

use std::mem::offset_of;
use std::path::{Path, PathBuf};

use hocket::{DataType, Error, Operator, Verified};
use hocket_plan::Capability;
use hocket_plan::abi::{BoundCall, DIGEST, KernelSpec, function_shape};
use itertools::Itertools;

use super::files::write_whole;

/// A device function, which gets its name from its file.
pub struct DeviceFunction<'a> {
    pub path: &'a Path,
    pub data_type: DataType,
    pub operator: Operator,
    pub capability: Capability,
    pub uses_multicast: bool,
}

impl DeviceFunction<'_> {
    /// Writes the PTX and the header, and returns the header's path.
    pub fn write(&self, verified: &Verified) -> Result<PathBuf, Error> {
        let (name, refused) = (self.name()?, |why: &dyn ToString| Error::Usage(why.to_string()));
        if self.operator == Operator::PreMulSum {
            return Err(refused(&"a device function cannot apply a factor"));
        }
        let (shape, entries) = function_shape(verified).map_err(|why| refused(&why))?;
        let has_multicast = shape.moves().iter().any(|it| it.multicast.from || it.multicast.to);
        let uses_multicast = self.uses_multicast && has_multicast;
        let spec =
            KernelSpec { uses_multicast, ..KernelSpec::new(shape, self.data_type, self.operator) };
        let schedule = verified.schedule().to_ron();
        // A header and a function that were not written together then cannot be linked.
        let identity =
            format!("{DIGEST} {} {} {uses_multicast} {schedule}", self.data_type, self.operator);
        let symbol = format!("{name}_{}", &blake3::hash(identity.as_bytes()).to_hex()[..16]);
        let ptx = hocket_kernels::device_function(&spec, &symbol, entries, self.capability);
        let ptx = ptx.map_err(|why| refused(&why))?;

        let literals = schedule.lines().map(|line| format!("    \"{}\\n\"", escaped(line.trim())));
        let header = format!(
            include_str!("header.h"),
            name = name,
            symbol = symbol,
            abi = DIGEST,
            uses_nvls = u8::from(uses_multicast),
            words = offset_of!(BoundCall, count) / 8,
            data_type = self.data_type,
            operator = self.operator,
            ranks = verified.schedule().collective.ranks,
            schedule = literals.format("\n"),
        );
        let header_path = self.path.with_extension("h");
        write_whole(self.path, &ptx)?;
        write_whole(&header_path, header.as_bytes()).map(|()| header_path)
    }

    fn name(&self) -> Result<&str, Error> {
        let is_name = |name: &&str| {
            name.starts_with(|it: char| it.is_ascii_alphabetic())
                && name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_')
        };
        let name = self.path.file_name().and_then(|it| it.to_str()?.strip_suffix(".ptx"));
        name.filter(is_name).ok_or_else(|| {
            Error::Usage(format!(
                "a device function is named after its file, which must be NAME.ptx with a name \
                 that C allows, and not {}",
                self.path.display()
            ))
        })
    }
}

/// Makes any text fit between the quotes of a C string. Two question marks could start a trigraph.
fn escaped(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b'"' | b'\\' | b'?' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    text.bytes().map(escape).collect()
}
