//! The error that users see: where, what, and what to do about it.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

pub type Result<T, E = Problem> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub what: String,
    pub remedy: Option<String>,
}

impl Problem {
    pub fn new(what: impl Display) -> Problem {
        Problem { what: what.to_string(), remedy: None }
    }

    #[must_use]
    pub fn remedy(self, remedy: impl Display) -> Problem {
        Problem { remedy: Some(remedy.to_string()), ..self }
    }

    #[must_use]
    pub fn at(self, place: impl Display) -> Problem {
        Problem { what: format!("{place}: {}", self.what), ..self }
    }

    /// Both, one after the other.
    #[must_use]
    pub fn and(self, next: Problem) -> Problem {
        Problem { what: format!("{self}\n{}", next.what), ..next }
    }

    pub fn one_line(&self) -> String {
        match &self.remedy {
            Some(remedy) => format!("{}; {remedy}", self.what),
            None => self.what.clone(),
        }
    }
}

impl Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.what)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "\n  help: {remedy}"))
    }
}

impl<E: std::error::Error> From<E> for Problem {
    fn from(error: E) -> Problem {
        Problem::new(error)
    }
}

pub trait At<T> {
    /// Names the file, line or option that an error is about.
    fn at(self, place: impl Display) -> Result<T>;
}

impl<T, E: Into<Problem>> At<T> for Result<T, E> {
    fn at(self, place: impl Display) -> Result<T> {
        self.map_err(|error| error.into().at(place))
    }
}

/// An error for a mistyped name, offering the nearest known one or else all of them.
pub fn unknown<'a>(kind: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Problem {
    let known: Vec<&str> = known.into_iter().collect();
    let likeness = |other: &str| strsim::jaro_winkler(&name.to_lowercase(), other);
    let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    Problem::new(format!("unknown {kind} `{}`", name.escape_debug())).remedy(match nearest {
        Some(nearest) if likeness(nearest) > 0.8 => format!("did you mean `{nearest}`?"),
        _ => format!("use one of: {}", known.join(", ")),
    })
}
