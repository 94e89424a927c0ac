//! Made-up `/proc` and `/sys` trees, for tests of what reads them.
#![allow(clippy::unwrap_used)]

use std::fs;

use tempfile::TempDir;

pub(crate) fn tree(files: &[(impl AsRef<str>, impl AsRef<str>)]) -> TempDir {
    let root = TempDir::new().unwrap();
    for (path, text) in files {
        let path = root.path().join(path.as_ref());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.as_ref()).unwrap();
    }
    root
}
