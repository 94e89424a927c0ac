//! A submit description, as one of its jobs reads it.

use std::collections::BTreeMap;

use crate::cluster::Cluster;
use crate::model::JobId;

pub(super) struct Description {
    /// By their names in lower case.
    pub(super) keys: BTreeMap<String, String>,
    pub(super) id: JobId,
}

impl Description {
    pub(super) fn of(cluster: &Cluster, id: JobId) -> Self {
        Self { keys: cluster.submission(id.number).attrs.clone(), id }
    }

    pub(super) fn get(&self, key: &str) -> Option<String> {
        self.keys.get(key).map(|text| self.expand(text, 8))
    }

    pub(super) fn transfers_files(&self) -> bool {
        !self.get("should_transfer_files").is_some_and(|it| it.eq_ignore_ascii_case("no"))
    }

    /// Fills in `$(NAME)`, and `$INT(NAME)` where that is a sum.
    fn expand(&self, text: &str, depth: u32) -> String {
        let Some((before, rest)) = text.split_once('$').filter(|_| depth > 0) else {
            return text.into();
        };
        let call = rest.split_once('(').filter(|(function, _)| ["", "INT"].contains(function));
        let Some((function, (name, after))) =
            call.and_then(|it| Some((it.0, it.1.split_once(')')?)))
        else {
            return format!("{before}${}", self.expand(rest, depth));
        };
        let mut value = match name.to_lowercase().as_str() {
            "cluster" | "clusterid" => self.id.number.to_string(),
            "process" | "procid" => self.id.index.unwrap_or(0).to_string(),
            "dollar" => "$".into(),
            name => self.keys.get(name).map_or(String::new(), |text| self.expand(text, depth - 1)),
        };
        if function == "INT" {
            let terms = value.split('+').filter_map(|term| term.trim().parse::<u32>().ok());
            value = terms.map(u64::from).sum::<u64>().to_string();
        }
        format!("{before}{value}{}", self.expand(after, depth))
    }
}
