//! Atomic replacement of a file.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;

type WriteFunction<'a> = &'a dyn Fn(&mut dyn Write) -> io::Result<()>;

/// Writes a new file in the directory of `path`, and renames it to `path` once it is complete.
///
/// On Linux the new file has no name until then (`O_TMPFILE`), so a killed process leaves nothing.
pub fn replace_file(path: &Path, write: WriteFunction<'_>) -> io::Result<()> {
    let target = match File::options().write(true).open(path) {
        // A pipe or a device cannot be replaced.
        Ok(existing) if !existing.metadata()?.is_file() => return write_buffered(&existing, write),
        Ok(_) if path.is_symlink() => fs::canonicalize(path)?,
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => path.to_owned(),
    };
    let file = AtomicWriteFile::open(target)?;
    write_buffered(file.as_file(), write)?;
    file.commit()
}

/// Headers and small tensors are written together, in one system call.
fn write_buffered(file: &File, write: WriteFunction<'_>) -> io::Result<()> {
    let mut file = BufWriter::new(file);
    write(&mut file)?;
    file.flush()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn an_incomplete_file_has_no_directory_entry() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("tensor.npy");
        for (expected_count, contents) in ["first", "second"].into_iter().enumerate() {
            let write = |file: &mut dyn Write| {
                file.write_all(contents.as_bytes())?;
                file.flush()?;
                assert_eq!(fs::read_dir(&directory)?.count(), expected_count);
                Ok(())
            };
            replace_file(&path, &write).unwrap();
            assert_eq!(fs::read_to_string(&path).unwrap(), contents);
        }
    }
}
