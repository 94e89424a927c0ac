//! `--dependency`.

use super::array::JobRef;

#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::slurm) struct Dependency {
    pub(in crate::slurm) terms: Vec<Term>,
    /// One term is enough, as with `?`.
    pub(in crate::slurm) is_either: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::slurm) enum Term {
    Singleton,
    After(Kind, JobRef),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::slurm) enum Kind {
    Start {
        minutes: u32,
    },
    Any,
    Ok,
    NotOk,
    /// The success of the element with the same index.
    Corresponding,
}

const KINDS: [(&str, Kind); 5] = [
    ("after", Kind::Start { minutes: 0 }),
    ("afterany", Kind::Any),
    ("afterok", Kind::Ok),
    ("afternotok", Kind::NotOk),
    ("aftercorr", Kind::Corresponding),
];

impl Kind {
    pub(in crate::slurm) fn name(self) -> &'static str {
        KINDS.iter().find(|(_, kind)| *kind == self).unwrap_or(&KINDS[0]).0
    }
}

impl Dependency {
    pub(in crate::slurm) fn parse(text: &str) -> Option<Dependency> {
        let text = text.trim().to_ascii_lowercase();
        let mut dependency = Dependency { terms: Vec::new(), is_either: text.contains('?') };
        if dependency.is_either && text.contains(',') {
            return None;
        }
        // A bare id is of the kind before it.
        let mut kind = Kind::Any;
        for part in text.split([',', '?']).filter(|part| !["", "0"].contains(part)) {
            if part == "singleton" {
                dependency.terms.push(Term::Singleton);
                continue;
            }
            let ids = match part.split_once(':') {
                Some((name, ids)) => {
                    kind = KINDS.iter().find(|(known, _)| *known == name)?.1;
                    ids
                }
                None => part,
            };
            for id in ids.split(':') {
                let (id, kind) = match (id.split_once('+'), kind) {
                    (Some((id, minutes)), Kind::Start { .. }) => {
                        (id, Kind::Start { minutes: minutes.parse().ok()? })
                    }
                    _ => (id, kind),
                };
                let job = JobRef::parse(id).filter(|job| job.step.is_none())?;
                dependency.terms.push(Term::After(kind, job));
            }
        }
        Some(dependency)
    }

    pub(in crate::slurm) fn jobs(&self) -> impl Iterator<Item = &JobRef> {
        self.terms.iter().filter_map(|term| match term {
            Term::After(_, job) => Some(job),
            Term::Singleton => None,
        })
    }
}
