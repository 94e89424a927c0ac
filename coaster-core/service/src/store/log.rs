//! The file of all tasks' output. Each byte has one place in it, whatever is done to the file.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::place::is_replaced;

pub(super) struct Log {
    file: BufWriter<File>,
    pub(super) end: i64,
    synced: i64,
    pub(super) was_cut: bool,
}

impl Log {
    pub(super) fn new(mut file: File) -> io::Result<Log> {
        let end = file.seek(SeekFrom::End(0))? as i64;
        Ok(Log { file: BufWriter::with_capacity(32 << 10, file), end, synced: end, was_cut: false })
    }

    pub(super) fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        self.end += bytes.len() as i64;
        Ok(())
    }

    /// Absent if the file ends before them.
    pub(super) fn read(&self, offset: i64, length: u32) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = vec![0; length as usize];
        match self.file.get_ref().read_exact_at(&mut bytes, offset as u64) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
            read => read.map(|()| Some(bytes)),
        }
    }

    /// For a reader, after the writer may have gone on in a new file.
    pub(super) fn follow(&mut self, path: &Path) {
        if is_replaced(self.file.get_ref(), path.metadata())
            && let Ok(new) = File::open(path)
        {
            *self.file.get_mut() = new;
        }
    }

    pub(super) fn sync(&mut self, path: &Path) -> io::Result<()> {
        if is_replaced(self.file.get_ref(), path.metadata()) {
            self.start_again(path)?;
        }
        let written = self.end as u64 - self.file.buffer().len() as u64;
        if self.file.get_ref().metadata()?.len() < written {
            // A hole stands for what was lost, so that the run can still be resumed.
            self.file.get_ref().set_len(written)?;
            self.was_cut = true;
        }
        if self.synced < self.end {
            self.file.flush()?;
            self.file.get_ref().sync_data()?;
            self.synced = self.end;
        }
        Ok(())
    }

    /// Goes on in the file that has the name now, with what came since the last sync.
    fn start_again(&mut self, path: &Path) -> io::Result<()> {
        let mut new = super::private_file().create(true).open(path)?;
        self.was_cut = new.metadata()?.len() < self.synced as u64;
        self.file.flush()?;
        let old = self.file.get_mut();
        old.seek(SeekFrom::Start(self.synced as u64))?;
        new.seek(SeekFrom::Start(self.synced as u64))?;
        io::copy(old, &mut new)?;
        new.set_len(self.end as u64)?;
        new.seek(SeekFrom::End(0))?;
        *old = new;
        Ok(())
    }
}
