//! `sites.xml`. Swift ran it as a program, so it need not be well-formed: any number of roots,
//! stray text, and variables.

use std::collections::HashMap;
use std::error::Error;

use coaster_engine::MAX_SITES;
use coaster_engine::problem::{At, Problem, Result};
use quick_xml::escape::unescape;
use quick_xml::events::Event;
use quick_xml::{Reader, XmlVersion};

use super::{Entry, Expansion, Pool, variable};

/// Variables that are set from others could otherwise double without end.
const LONGEST_VALUE: usize = 4096;
const MAX_DEPTH: usize = 64;

/// Fills in each `{name}` that has a value.
fn expand(text: &str, known: &HashMap<String, String>, size: &mut Expansion) -> Result<String> {
    size.add(text.len())?;
    let mut expanded = String::new();
    for piece in text.trim().split_inclusive('}') {
        let found = piece.strip_suffix('}').and_then(|piece| {
            let (before, name) = piece.rsplit_once('{')?;
            Some((before, known.get(name).cloned().or_else(|| variable(name))?))
        });
        let (before, value) = found.unwrap_or((piece, String::new()));
        size.add(value.len())?;
        expanded.extend([before, &value]);
    }
    Ok(expanded)
}

pub(super) fn pools(text: &str, file: &str) -> Result<Vec<Pool>> {
    let mut reader = Reader::from_str(text);
    let config = reader.config_mut();
    config.expand_empty_elements = true;
    config.allow_dangling_amp = true;
    let mut size = Expansion::default();
    let (mut pools, mut variables) = (Vec::<Pool>::new(), HashMap::<String, String>::new());
    let mut open: Vec<(String, HashMap<String, String>, usize)> = Vec::new();
    let (mut content, mut line, mut counted) = (String::new(), 1, 0);
    loop {
        let event = reader.read_event();
        let position =
            if event.is_ok() { reader.buffer_position() } else { reader.error_position() } as usize;
        line += text.as_bytes()[counted..position.max(counted)]
            .iter()
            .filter(|&&byte| byte == b'\n')
            .count();
        counted = position.max(counted);
        let broken = |what: String, line| {
            Problem::new(what).remedy("mend the XML there").at(format_args!("{file}:{line}"))
        };
        let mut expand =
            |text: &str| expand(text, &variables, &mut size).at(format_args!("{file}:{line}"));
        match event.map_err(|error| broken(error.source().unwrap_or(&error).to_string(), line))? {
            Event::Start(tag) => {
                if open.len() == MAX_DEPTH {
                    let what = format!("nested deeper than the limit of {MAX_DEPTH}");
                    return Err(broken(what, line));
                }
                let mut attributes = HashMap::new();
                for attribute in tag.html_attributes() {
                    let attribute = attribute.map_err(|error| broken(error.to_string(), line))?;
                    let value = attribute
                        .normalized_value(XmlVersion::Implicit1_0)
                        .map_err(|error| broken(error.to_string(), line))?;
                    attributes.insert(attribute.key.as_ref().to_lowercase(), expand(&value)?);
                }
                let name = tag.local_name().as_ref().to_lowercase();
                if name == "pool" {
                    if pools.len() > MAX_SITES {
                        // The caller refuses so many.
                        return Ok(pools);
                    }
                    pools.push(Pool {
                        name: attributes.get("handle").cloned().unwrap_or_default(),
                        line,
                        ..Pool::default()
                    });
                }
                open.push((name, attributes, line));
                content.clear();
            }
            Event::Text(text) => content += &text.xml10_content(),
            Event::CData(text) => content += &text.xml10_content(),
            Event::GeneralRef(name) => {
                content += &unescape(&format!("&{};", name.xml10_content()))
                    .map_err(|error| broken(error.to_string(), line))?
            }
            Event::End(_) => {
                let Some((name, attributes, line)) = open.pop() else { continue };
                let get = |name: &str| attributes.get(name).cloned().unwrap_or_default();
                let value =
                    attributes.get("value").cloned().map_or_else(|| expand(&content), Ok)?;
                let pool =
                    pools.last_mut().filter(|_| open.iter().any(|(name, ..)| name == "pool"));
                match (name.as_str(), pool) {
                    ("getenv", _) => content = format!("{{env.{}}}", get("name")),
                    ("set", _) if value.len() <= LONGEST_VALUE => {
                        drop(variables.insert(get("name"), value))
                    }
                    ("execution", Some(pool)) => {
                        pool.provider = get("provider");
                        pool.job_manager = get("jobmanager");
                        pool.url = get("url");
                    }
                    ("jobmanager", Some(pool)) => {
                        pool.provider = "gt2".to_owned();
                        pool.url = get("url");
                    }
                    ("profile", Some(pool)) if get("namespace").eq_ignore_ascii_case("env") => {
                        pool.env.push((get("key"), value))
                    }
                    ("env", Some(pool)) => pool.env.push((get("name"), value)),
                    ("profile", Some(pool)) => {
                        pool.entries.push(Entry { key: get("key"), value, line })
                    }
                    (_, Some(pool)) => pool.entries.push(Entry { key: name, value, line }),
                    _ => {}
                }
            }
            Event::Eof => {
                return open.pop().map_or(Ok(pools), |(name, _, line)| {
                    Err(broken(format!("<{name}> is never closed"), line))
                });
            }
            _ => {}
        }
    }
}
