//! Constructors of the errors that this crate returns.

use std::io;
use std::path::Path;

use einsmith_core::Error;

pub fn create_file_error(path: &Path, cause: &io::Error) -> Error {
    Error::File(format!("{}: {cause}", path.display()))
}

pub fn create_data_error(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}
