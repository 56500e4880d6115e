//! The paths that examples read from and write to.

#![allow(dead_code, reason = "not every example does both")]

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

/// A file of examples/data.
pub fn bundled(name: &str) -> PathBuf {
    // The manifest of examples/pretrained is below the root.
    let mut directories =
        Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().map(|root| root.join("examples/data"));
    directories.find(|directory| directory.is_dir()).unwrap_or_default().join(name)
}

/// Parses an option that names a file to write, so that a slip is known before training and not after it.
pub fn output(text: &str) -> Result<PathBuf> {
    let path = std::path::absolute(text)?;
    ensure!(!path.is_dir(), "it is a folder");
    ensure!(path.parent().is_some_and(Path::is_dir), "its folder does not exist");
    Ok(text.into())
}
