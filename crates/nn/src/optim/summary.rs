//! An optimizer's settings as text, for the fingerprint of a run.

use std::collections::{BTreeMap, BTreeSet};

use super::Optimizer;

impl Optimizer {
    /// Returns the clipping limit and each group's method and members, by name. Checkpoints store these strings.
    pub(crate) fn describe_settings(&self) -> BTreeMap<String, String> {
        let mut settings = BTreeMap::from([("clipping".into(), format!("{:?}", self.clipping))]);
        for (index, group) in self.groups.iter().enumerate() {
            let members = self.members.iter().filter(|&(_, &group_index)| group_index == index);
            let names: BTreeSet<&str> = members.map(|(parameter, _)| parameter.name()).collect();
            settings.insert(format!("method {index}"), format!("{:?}", group.method));
            settings.extend((index > 0).then(|| (format!("group {index}"), format!("{names:?}"))));
        }
        settings
    }
}
