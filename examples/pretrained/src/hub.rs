//! A model's files, from a directory or from the Hugging Face hub.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use lockgrad::prelude::*;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;
use tokenizers::{EncodeOptions, Override, Tokenizer, TruncationParams};
use ureq::tls::{RootCerts, TlsConfig};

pub struct Hub {
    pub endpoint: String,
    pub cache_directory: PathBuf,
    /// Bounds the name lookup, the connection, and each read and write. A slow download that progresses continues.
    pub timeout: Duration,
}

impl Hub {
    /// The hub at `HF_ENDPOINT`, with its cache in `target/hub`.
    fn from_env() -> Self {
        Hub {
            endpoint: std::env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into()),
            cache_directory: Path::new(env!("CARGO_MANIFEST_DIR")).join("target/hub"),
            timeout: Duration::from_secs(30),
        }
    }

    /// Parses a file of `model`, which is a directory or else a name on the hub. A download enters the cache only if
    /// `parse` accepts it, and replaces a cached file that `parse` rejects.
    pub fn load<T>(&self, model: &str, file_name: &str, parse: impl Fn(&Path) -> Result<T>) -> Result<T> {
        let parse =
            |path: &Path| parse(path).with_context(|| format!("cannot use the {file_name} of {model}"));
        if Path::new(model).is_dir() {
            return parse(&Path::new(model).join(file_name));
        }
        ensure!(is_hub_name(model), "{model:?} is neither a directory nor a name of the form owner/model");
        let path = self.cache_directory.join(model).join(file_name);
        parse(&path).or_else(|_| {
            let file = self.download(model, file_name).with_context(|| {
                format!("cannot download the {file_name} of {model}; pass a directory with the model's files instead")
            })?;
            parse(file.path())?;
            file.persist(&path)?;
            // Parsed again, since the result may keep its path for error messages.
            parse(&path)
        })
    }

    fn download(&self, model: &str, file_name: &str) -> Result<NamedTempFile> {
        let timeout = Some(self.timeout);
        let request = ureq::get(format!("{}/{model}/resolve/main/{file_name}", self.endpoint))
            .config()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_write(timeout)
            .timeout_per_read(timeout)
            .build();
        let mut body = request.call()?.into_body().into_reader();
        let directory = self.cache_directory.join(model);
        std::fs::create_dir_all(&directory)?;
        let mut file = NamedTempFile::new_in(directory)?;
        std::io::copy(&mut body, &mut file)?;
        file.as_file().sync_all()?;
        Ok(file)
    }
}

fn is_hub_name(model: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(char::is_alphanumeric)
            && part.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
    };
    model.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name))
}

pub fn load_config<Config: DeserializeOwned>(model: &str) -> Result<Config> {
    Hub::from_env().load(model, "config.json", |path| Ok(serde_json::from_slice(&std::fs::read(path)?)?))
}

pub fn load_weights(model: &str) -> Result<Checkpoint> {
    Hub::from_env().load(model, "model.safetensors", |path| Ok(Checkpoint::open(path)?))
}

/// Returns a function from a text to its tokens, without padding. With a `max_length`, which counts the special tokens
/// too, it truncates.
pub fn load_tokenizer(
    model: &str,
    max_length: Option<usize>,
) -> Result<impl Fn(&str) -> Result<Vec<usize>> + use<>> {
    let tokenizer: Tokenizer = Hub::from_env().load(model, "tokenizer.json", |path| {
        tokenizers::from_file(path).map_err(|cause| anyhow!("{cause}"))
    })?;
    let mut options = EncodeOptions::default();
    (options.padding, options.truncation) = (Override::Off, Override::Off);
    if let Some(max_length) = max_length {
        let mut truncation = TruncationParams::default();
        truncation.max_length = max_length;
        options.truncation = Override::With(truncation);
    }
    Ok(move |text: &str| {
        let encodings = tokenizer
            .encode(text, &options)
            .wait()
            .map_err(|cause| anyhow!("cannot tokenize {text:?}: {cause}"))?;
        Ok(encodings[0].ids().iter().map(|&id| id as usize).collect())
    })
}
