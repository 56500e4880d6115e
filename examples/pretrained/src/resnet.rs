//! ResNet-18 (He et al., 2016), with the weights' names of timm and torchvision.

use lockgrad::Result;
use lockgrad::prelude::*;
use serde::{Deserialize, Deserializer, de};
use serde_json::{Map, Value, json};

/// The width of the features that the head takes.
pub const FEATURES: usize = 512;

/// What is needed of a timm model's config.json. One that asks for another architecture does not deserialize.
#[derive(Clone, Debug, Deserialize)]
pub struct Config {
    pub num_classes: usize,
    pub pretrained_cfg: Colours,
    #[serde(flatten, deserialize_with = "check_settings")]
    _other_settings: (),
}

/// Rejects the settings that make timm build a different model. An absent one has its default.
fn check_settings<'de, D: Deserializer<'de>>(deserializer: D) -> Result<(), D::Error> {
    let supported = json!({
        "architecture": "resnet18",
        "global_pool": "avg",
        "in_chans": 3,
        "output_stride": 32,
        "drop_rate": 0,
        "drop_path_rate": 0,
        "drop_block_rate": 0,
    });
    let check = |name: &str, value: &Value| match supported.get(name) {
        Some(expected) if value == expected || value.is_number() && value.as_f64() == expected.as_f64() => {
            Ok(())
        }
        Some(expected) => Err(de::Error::custom(format!("{name} must be {expected}, got {value}"))),
        None => Err(de::Error::custom(format!("model_args.{name} is not supported"))),
    };
    let settings = Value::Object(Map::deserialize(deserializer)?);
    check("architecture", &settings["architecture"])?;
    settings.get("global_pool").map_or(Ok(()), |value| check("global_pool", value))?;
    // timm passes each of `model_args` to the constructor. These two affect only the weights, which are loaded.
    let arguments = settings["model_args"].as_object().into_iter().flatten();
    arguments
        .filter(|(name, value)| {
            !value.is_null() && !["num_classes", "zero_init_last"].contains(&name.as_str())
        })
        .try_for_each(|(name, value)| check(name, value))
}

/// The statistics of red, green and blue by which images are standardized.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Colours {
    pub mean: [f32; 3],
    pub std: [f32; 3],
}

/// A convolution without a bias, and its batch norm.
struct Unit(Conv2d, BatchNorm);

impl Unit {
    fn new(
        parameters: &mut Parameters,
        [conv, norm]: [&str; 2],
        [inputs, outputs]: [usize; 2],
        size: usize,
        stride: usize,
    ) -> Result<Self> {
        let weight =
            parameters.add(&format!("{conv}.weight"), &[outputs, inputs, size, size], Init::KaimingNormal)?;
        let conv =
            Conv2d { weight, bias: None, conv: Window::new(size).stride(stride).padding(size / 2).into() };
        Ok(Unit(conv, BatchNorm::for_images(parameters, norm, outputs)?))
    }

    fn apply<'g>(&self, x: Var<'g>) -> Var<'g> {
        self.1.apply(self.0.apply(x))
    }
}

struct Residual {
    first: Unit,
    second: Unit,
    /// Where the block widens, it also halves the image, and its shortcut must do both.
    shortcut: Option<Unit>,
}

impl Residual {
    fn new(parameters: &mut Parameters, name: &str, inputs: usize, outputs: usize) -> Result<Self> {
        let mut unit = |conv, norm, inputs, size, stride| {
            let names = [&*format!("{name}.{conv}"), &format!("{name}.{norm}")];
            Unit::new(parameters, names, [inputs, outputs], size, stride)
        };
        let widens = inputs != outputs;
        Ok(Residual {
            first: unit("conv1", "bn1", inputs, 3, if widens { 2 } else { 1 })?,
            second: unit("conv2", "bn2", outputs, 3, 1)?,
            shortcut: widens.then(|| unit("downsample.0", "downsample.1", inputs, 1, 2)).transpose()?,
        })
    }

    fn apply<'g>(&self, x: Var<'g>) -> Var<'g> {
        let shortcut = self.shortcut.as_ref().map_or(x, |unit| unit.apply(x));
        (self.second.apply(self.first.apply(x).relu()) + shortcut).relu()
    }
}

pub struct ResNet {
    colours: Colours,
    stem: Unit,
    blocks: Vec<Residual>,
    /// From the features to the classes that it was trained on.
    pub head: Linear,
}

impl ResNet {
    /// A model with random weights.
    pub fn new(parameters: &mut Parameters, config: &Config) -> Result<Self> {
        let stem = Unit::new(parameters, ["conv1", "bn1"], [3, 64], 7, 2)?;
        let (mut blocks, mut inputs) = (Vec::new(), 64);
        for (stage, outputs) in (1..).zip([64, 128, 256, FEATURES]) {
            for index in 0..2 {
                blocks.push(Residual::new(parameters, &format!("layer{stage}.{index}"), inputs, outputs)?);
                inputs = outputs;
            }
        }
        let head = Linear::new(parameters, "fc", FEATURES, config.num_classes)?;
        Ok(ResNet { colours: config.pretrained_cfg, stem, blocks, head })
    }

    /// A model with the weights of `checkpoint`. `parameters` must be empty; add a new head afterwards.
    pub fn load(parameters: &mut Parameters, config: &Config, checkpoint: Checkpoint) -> Result<Self> {
        let resnet = ResNet::new(parameters, config)?;
        checkpoint.load(parameters)?;
        Ok(resnet)
    }

    /// Takes images `[N, 3, H, W]`, with values from 0 to 1, to `[N, FEATURES]`.
    pub fn features<'g>(&self, images: Var<'g>) -> Var<'g> {
        let [mean, std] = [self.colours.mean, self.colours.std]
            .map(|values| images.graph().constant(&values).reshape(&[3, 1, 1]));
        let x = self.stem.apply((images - mean) / std).max_pool2d(Window::new(3).stride(2).padding(1)).relu();
        self.blocks.iter().fold(x, |x, block| block.apply(x)).mean([2, 3])
    }
}
