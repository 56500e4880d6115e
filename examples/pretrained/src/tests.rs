//! Run with `cargo test --features pretrained --example pretrained`. The hub is a mock server on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use lockgrad::prelude::*;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::bert::{self, Bert};
use crate::hub::Hub;
use crate::resnet;

/// Deserializes `config` with the entries of `overrides` added.
fn parse_config<Config: DeserializeOwned>(mut config: Value, overrides: Value) -> serde_json::Result<Config> {
    config.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    serde_json::from_value(config)
}

fn parse_bert_config(overrides: Value) -> serde_json::Result<bert::Config> {
    let config = json!({
        "model_type": "bert", "vocab_size": 5, "max_position_embeddings": 3, "type_vocab_size": 2, "hidden_size": 4,
        "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2, "layer_norm_eps": 1e-12,
        "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1, "use_cache": true,
    });
    parse_config(config, overrides)
}

fn parse_resnet_config(overrides: Value) -> serde_json::Result<resnet::Config> {
    let statistics = json!({"mean": [0, 0, 0], "std": [1, 1, 1]});
    parse_config(
        json!({"architecture": "resnet18", "num_classes": 3, "pretrained_cfg": statistics}),
        overrides,
    )
}

#[test]
fn unsupported_settings_are_named() {
    parse_bert_config(json!({"is_decoder": false, "pruned_heads": {}, "hidden_act": "gelu"})).unwrap();
    for (overrides, expected) in [
        (json!({"is_decoder": true}), "is_decoder must be false, got true"),
        (json!({"add_cross_attention": true}), "add_cross_attention must be false, got true"),
        (json!({"hidden_act": "relu"}), "hidden_act must be \"gelu\", got \"relu\""),
        (json!({"auto_map": {}}), "auto_map must be null, got {}"),
    ] {
        assert_eq!(parse_bert_config(overrides).unwrap_err().to_string(), expected);
    }
    parse_resnet_config(json!({"global_pool": "avg", "model_args": {"drop_rate": 0.0, "num_classes": 3}}))
        .unwrap();
    for (overrides, expected) in [
        (json!({"architecture": "resnet34"}), "architecture must be \"resnet18\", got \"resnet34\""),
        (json!({"global_pool": "avgmax"}), "global_pool must be \"avg\", got \"avgmax\""),
        (json!({"model_args": {"output_stride": 16}}), "output_stride must be 32, got 16"),
        (json!({"model_args": {"act_layer": "silu"}}), "model_args.act_layer is not supported"),
    ] {
        assert_eq!(parse_resnet_config(overrides).unwrap_err().to_string(), expected);
    }
}

#[test]
fn bert_loads_prefixed_weights_beside_a_task_head() -> Result<()> {
    let (config, mut original, mut loaded) =
        (parse_bert_config(json!({}))?, Parameters::new(1), Parameters::new(2));
    let expected = Bert::new(&mut original, config.clone())?;
    let add_prefix = |name: &str| {
        Some(format!("bert.{}", name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")))
    };
    let checkpoint = Checkpoint::of(&original)?
        .renamed(add_prefix)?
        .with_array("cls.predictions.bias", &lockgrad::ndarray::arr1(&[0f32; 5]))?;
    let actual = Bert::load(&mut loaded, config, checkpoint)?;
    let g = Graph::new();
    assert_eq!(actual.apply(&g, &[4, 1]).value()?, expected.apply(&g, &[4, 1]).value()?);
    Ok(())
}

/// Starts a server that sends each of `responses` on a connection of its own, and waits until the client closes it.
fn start_mock_hub(cache_directory: &Path, responses: &'static [&str]) -> Result<Hub> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let endpoint = format!("http://{}", listener.local_addr()?);
    std::thread::spawn(move || {
        for response in responses {
            let mut stream = listener.accept().unwrap().0;
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            stream.write_all(response.as_bytes()).unwrap();
            let _ = stream.read(&mut [0]);
        }
    });
    Ok(Hub { endpoint, cache_directory: cache_directory.into(), timeout: Duration::from_secs(1) })
}

fn load_json(hub: &Hub) -> Result<Value> {
    hub.load("owner/model", "a.json", |path| Ok(serde_json::from_slice(&std::fs::read(path)?)?))
}

#[test]
fn only_a_valid_body_is_cached() -> Result<()> {
    const VALID: &str = "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\n[7]";
    let cache = tempfile::tempdir()?;
    let directory = cache.path().join("owner/model");
    let hub =
        start_mock_hub(cache.path(), &["HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>", VALID, VALID])?;
    assert_eq!(load_json(&hub).unwrap_err().to_string(), "cannot use the a.json of owner/model");
    assert_eq!(directory.read_dir()?.count(), 0);
    assert_eq!(load_json(&hub)?, json!([7]));
    std::fs::write(directory.join("a.json"), "[8]")?;
    assert_eq!(load_json(&hub)?, json!([8]));
    std::fs::write(directory.join("a.json"), "<html>")?;
    assert_eq!(load_json(&hub)?, json!([7]));
    Ok(())
}

#[test]
fn stalled_headers_or_body_time_out() -> Result<()> {
    let cache = tempfile::tempdir()?;
    let hub = start_mock_hub(cache.path(), &["", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n[7]"])?;
    for _ in 0..2 {
        let message = format!("{:#}", load_json(&hub).unwrap_err());
        assert!(message.contains("cannot download") && message.contains("timeout"), "{message}");
    }
    assert_eq!(cache.path().join("owner/model").read_dir()?.count(), 0);
    Ok(())
}
