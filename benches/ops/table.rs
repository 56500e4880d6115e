//! Reads cases.txt.

use lockgrad::ndarray::ArrayD;
use serde::Serialize;
use serde_json::Value;

#[derive(Serialize)]
pub struct Operand {
    pub shape: Vec<usize>,
    /// All the nodes of a case share it.
    pub is_weight: bool,
    pub is_constant: bool,
    pub is_positive: bool,
}

impl Operand {
    /// compare.py makes the same numbers.
    pub fn values(&self, seed: usize) -> ArrayD<f32> {
        let values = filled(&self.shape, seed);
        if self.is_positive { values * 0.5 + 1.0 } else { values }
    }
}

/// Numbers between -1 and 1.
pub fn filled(shape: &[usize], seed: usize) -> ArrayD<f32> {
    let value = |index: usize| (index * 7919 + seed * 389) % 1009;
    let values = (0..shape.iter().product()).map(|index| value(index) as f32 / 504.5 - 1.0);
    ArrayD::from_shape_vec(shape, values.collect()).unwrap()
}

#[derive(Serialize)]
pub struct Case {
    pub name: String,
    pub op: &'static str,
    pub pass: &'static str,
    pub operands: Vec<Operand>,
    pub attrs: Value,
    pub nodes: usize,
    pub is_strided: bool,
    pub is_f64: bool,
}

/// The words of a line that starts with `=`.
struct Size(Vec<&'static str>);

impl Size {
    fn get(&self, name: &str) -> Option<usize> {
        self.0.iter().find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
    }

    fn has(&self, flag: &str) -> bool {
        self.0[1..].contains(&flag)
    }

    fn product(&self, factors: &str) -> usize {
        factors.split('*').map(|factor| self.get(factor).or(factor.parse().ok()).expect(factor)).product()
    }

    fn operand(&self, word: &str) -> Operand {
        let (role, shape) = word.split_once(':').unwrap_or(("", word));
        Operand {
            shape: shape.trim_start_matches('+').split(',').map(|extent| self.product(extent)).collect(),
            is_weight: role == "w",
            is_constant: role == "c",
            is_positive: shape.starts_with('+'),
        }
    }

    fn attrs(&self, text: &str) -> Value {
        let mut parts = text.split('$');
        let mut json = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (term, rest) = part.split_at(part.find([',', ']']).unwrap_or(part.len()));
            json += &match term.split_once('<').map(|(len, end)| (self.product(len), self.product(end))) {
                Some((len, end)) => format!("{:?}", Vec::from_iter((0..len).map(|i| i * 7919 % 1009 % end))),
                None => self.product(term).to_string(),
            };
            json += rest;
        }
        serde_json::from_str(&format!("{{{json}}}")).expect(text)
    }
}

/// Each line of the table, at each of its sizes, for each pass.
pub fn cases() -> Vec<Case> {
    let (mut cases, mut sizes) = (Vec::new(), Vec::new());
    for line in include_str!("cases.txt").lines().filter(|line| !line.starts_with('#')) {
        if line.is_empty() {
            sizes.clear();
        } else if let Some(words) = line.strip_prefix('=') {
            sizes.push(Size(words.split_whitespace().collect()));
        } else {
            let mut fields = line.split('|').map(str::trim);
            let [name, operands, attrs] = [(); 3].map(|()| fields.next().unwrap_or_default());
            for size in &sizes {
                let other =
                    ["second", "curvature", "gradcheck", "update"].into_iter().find(|pass| size.has(pass));
                cases.extend(other.map_or(vec!["forward", "backward"], |pass| vec![pass]).into_iter().map(
                    |pass| Case {
                        name: format!("{name}/{}/{pass}", size.0[0]),
                        op: name.split(' ').next().unwrap_or(name),
                        pass,
                        operands: operands.split_whitespace().map(|word| size.operand(word)).collect(),
                        attrs: size.attrs(attrs),
                        nodes: size.get("nodes").unwrap_or(1),
                        is_strided: size.has("strided"),
                        is_f64: size.has("f64"),
                    },
                ));
            }
        }
    }
    cases.retain(|case| case.pass == "forward" || !matches!(case.op, "detach" | "greater"));
    cases
}
