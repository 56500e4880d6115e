//! BERT (Devlin et al., 2019), with the weights' names of `BertModel` in Hugging Face's transformers.

use lockgrad::prelude::*;
use lockgrad::{Attention, Result};
use serde::{Deserialize, Deserializer, de};
use serde_json::{Map, Value, json};

/// What is needed of a model's config.json. One that asks for another architecture does not deserialize.
#[derive(Clone, Debug, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub max_position_embeddings: usize,
    pub type_vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub layer_norm_eps: f64,
    pub hidden_dropout_prob: f64,
    pub attention_probs_dropout_prob: f64,
    #[serde(flatten, deserialize_with = "check_settings")]
    _other_settings: (),
}

/// Rejects the settings that make transformers build a different model. An absent one has its default.
fn check_settings<'de, D: Deserializer<'de>>(deserializer: D) -> Result<(), D::Error> {
    let supported = json!({
        "model_type": "bert",
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "is_decoder": false,
        "is_encoder_decoder": false,
        "add_cross_attention": false,
        "pruned_heads": {},
        "auto_map": null,
        "quantization_config": null,
    });
    for (name, value) in Map::<String, Value>::deserialize(deserializer)? {
        if let Some(expected) =
            supported.get(&name).filter(|&expected| !value.is_null() && value != *expected)
        {
            return Err(de::Error::custom(format!("{name} must be {expected}, got {value}")));
        }
    }
    Ok(())
}

/// The name in `BertModel` of a weight without its `bert.` prefix, or `None` if this model does not use it.
fn normalize_name(name: &str) -> Option<String> {
    let is_unused = name.starts_with("pooler.")
        || matches!(name, "embeddings.position_ids" | "embeddings.token_type_ids");
    // Checkpoints that were converted from TensorFlow have its names for the weights of a layer norm.
    (!is_unused).then(|| {
        name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    })
}

fn norm(parameters: &mut Parameters, part: &str, config: &Config) -> Result<LayerNorm> {
    let norm = LayerNorm::new(parameters, &format!("{part}.LayerNorm"), config.hidden_size)?;
    Ok(LayerNorm { eps: config.layer_norm_eps, ..norm })
}

struct Layer {
    query: Linear,
    key: Linear,
    value: Linear,
    mix: Linear,
    attention_norm: LayerNorm,
    up: Linear,
    down: Linear,
    output_norm: LayerNorm,
}

impl Layer {
    fn new(parameters: &mut Parameters, name: &str, config: &Config) -> Result<Self> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let mut linear =
            |part, inputs, outputs| Linear::new(parameters, &format!("{name}.{part}"), inputs, outputs);
        Ok(Layer {
            query: linear("attention.self.query", width, width)?,
            key: linear("attention.self.key", width, width)?,
            value: linear("attention.self.value", width, width)?,
            mix: linear("attention.output.dense", width, width)?,
            up: linear("intermediate.dense", width, inner)?,
            down: linear("output.dense", inner, width)?,
            attention_norm: norm(parameters, &format!("{name}.attention.output"), config)?,
            output_norm: norm(parameters, &format!("{name}.output"), config)?,
        })
    }

    fn apply<'g>(&self, x: Var<'g>, config: &Config) -> Var<'g> {
        let [queries, keys, values] = [&self.query, &self.key, &self.value]
            .map(|projection| projection.apply(x).split_heads(config.num_attention_heads));
        let options =
            Attention { mask: Mask::None, scale: None, dropout: config.attention_probs_dropout_prob };
        let attended = self.mix.apply(queries.attention(keys, values, options).join_heads());
        let x = self.attention_norm.apply(x + attended.dropout(config.hidden_dropout_prob));
        let fed = self.down.apply(self.up.apply(x).gelu());
        self.output_norm.apply(x + fed.dropout(config.hidden_dropout_prob))
    }
}

pub struct Bert {
    pub config: Config,
    words: Embedding,
    positions: Embedding,
    segments: Embedding,
    norm: LayerNorm,
    layers: Vec<Layer>,
}

impl Bert {
    /// A model with random weights.
    pub fn new(parameters: &mut Parameters, config: Config) -> Result<Self> {
        let mut table = |name, entries| {
            let name = format!("embeddings.{name}_embeddings");
            Embedding::with_init(parameters, &name, entries, config.hidden_size, Init::Normal(0.02))
        };
        Ok(Bert {
            words: table("word", config.vocab_size)?,
            positions: table("position", config.max_position_embeddings)?,
            segments: table("token_type", config.type_vocab_size)?,
            norm: norm(parameters, "embeddings", &config)?,
            layers: (0..config.num_hidden_layers)
                .map(|index| Layer::new(parameters, &format!("encoder.layer.{index}"), &config))
                .collect::<Result<_>>()?,
            config,
        })
    }

    /// A model with the weights of `checkpoint`, less its pooler and any task head. `parameters` must be empty; add a
    /// head afterwards.
    pub fn load(parameters: &mut Parameters, config: Config, checkpoint: Checkpoint) -> Result<Self> {
        let bert = Bert::new(parameters, config)?;
        // A model with a task head, such as `BertForMaskedLM`, has the encoder under `bert.` and the head beside it.
        let prefix =
            if checkpoint.weights().any(|(name, _)| name.starts_with("bert.")) { "bert." } else { "" };
        checkpoint.renamed(|name| normalize_name(name.strip_prefix(prefix)?))?.load(parameters)?;
        Ok(bert)
    }

    /// A vector for each of one text's `tokens`: `[len, hidden_size]`. There is no padding, and so no mask.
    pub fn apply<'g>(&self, g: &'g Graph, tokens: &[usize]) -> Var<'g> {
        let positions: Vec<usize> = (0..tokens.len()).collect();
        let sum =
            self.words.lookup(g, tokens) + self.segments.lookup(g, 0) + self.positions.lookup(g, &positions);
        let x = self.norm.apply(sum).dropout(self.config.hidden_dropout_prob);
        self.layers.iter().fold(x, |x, layer| layer.apply(x, &self.config))
    }
}
