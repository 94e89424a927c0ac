//! `sacctmgr -P show`: associations, the QOS and the user.

use super::{CLUSTER, accounting, extra, parse, unsupported};
use crate::cluster::Cluster;
use crate::dialect::{Answer, Call, Reply};
use crate::getopt::Options;

/// A field's names, and its heading last. A name may be cut short, so the order counts.
const FIELDS: &str = "Account Cluster DefaultAccount:Def+Acct DefaultQOS:Def+QOS Flags GrpJobs \
    GrpSubmitJobs:GrpSubmit GrpTRES GrpWall MaxJobs MaxJobsPerUser:MaxJobsPU MaxSubmitJobs:MaxSubmit \
    MaxSubmitJobsPerUser:MaxSubmitJobsPU:MaxSubmitPU MaxTRESPerJob:MaxTRES MaxTRESPerNode \
    MaxTRESPerUser:MaxTRESPU MaxTRESPerAccount:MaxTRESPA MaxWallDurationPerJob:MaxWall \
    MinTRESPerJob:MinTRES Name Partition QOSLevel:QOS User";

/// Values by heading.
type Record = Vec<(&'static str, String)>;

fn heading(field: &str) -> Result<&'static str, Reply> {
    let name = field.split('%').next().unwrap_or_default().to_lowercase();
    let is_meant =
        |names: &&str| names.split(':').any(|known| known.to_lowercase().starts_with(&name));
    let found = FIELDS.split(' ').find(is_meant).and_then(|names| names.rsplit(':').next());
    found.ok_or_else(|| Reply::fail(1, format!("Unknown field '{field}'")))
}

/// The records of a kind, and the heading that a bare word is matched with.
fn records(cluster: &Cluster, kind: &str) -> Option<(Vec<Record>, &'static str)> {
    let (site, policy) = (extra(cluster), cluster.model.policy());
    let limit = |lead: &str, limit: Option<u32>| {
        limit.map(|limit| format!("{lead}{limit}")).unwrap_or_default()
    };
    let mut accounts = accounting::accounts(&site);
    let user = vec![("User", cluster.host.user.clone()), ("Def+Acct", accounts[0].into())];
    accounts.sort_unstable();
    let association = |account: &str| {
        vec![
            ("Cluster", CLUSTER.into()),
            ("Account", account.into()),
            ("User", cluster.host.user.clone()),
            ("MaxSubmit", limit("", accounting::max_submit_jobs(&site, account))),
            ("QOS", accounting::QOS.into()),
            ("Def+QOS", accounting::QOS.into()),
        ]
    };
    let qos = vec![
        ("Name", accounting::QOS.into()),
        ("Flags", if site.deny_on_limit { "DenyOnLimit" } else { "" }.into()),
        ("MaxTRESPU", limit("cpu=", site.qos_max_cpus_per_user)),
        ("MinTRES", limit("node=", site.qos_min_nodes)),
        ("MaxSubmitPU", limit("", policy.max_jobs)),
        ("MaxJobsPU", limit("", policy.max_running)),
    ];
    match kind {
        "assoc" | "association" | "associations" => {
            Some((accounts.into_iter().map(association).collect(), ""))
        }
        "qos" => Some((vec![qos], "Name")),
        "user" | "users" => Some((vec![user], "User")),
        _ => None,
    }
}

pub(super) fn call(cluster: &Cluster, call: &Call) -> Answer {
    let mut options = Options::new();
    let words =
        parse(call, "n:noheader p:parsable P:parsable2 r:readonly", &call.args, &mut options)?;
    let lacking = || unsupported(call, "anything but -P show assoc|qos|user format=FIELDS");
    let [verb, kind, conditions @ ..] = &words[..] else { return Err(lacking()) };
    let end = if options.contains_key("parsable") { "|\n" } else { "\n" };
    let is_listing = ["show", "list"].contains(&verb.as_str())
        && options.keys().any(|key| key.starts_with("parsable"));
    let (mut records, key) =
        records(cluster, &kind.to_lowercase()).filter(|_| is_listing).ok_or_else(lacking)?;
    let value = |record: &Record, heading| {
        record
            .iter()
            .find(|field| field.0 == heading)
            .map(|field| field.1.clone())
            .unwrap_or_default()
    };
    let mut headings = Vec::new();
    for word in conditions.iter().filter(|word| *word != "where") {
        let (field, list) = match word.split_once('=') {
            Some((name, list)) if name.eq_ignore_ascii_case("format") => {
                headings = list.split(',').map(heading).collect::<Result<_, _>>()?;
                continue;
            }
            Some((name, list)) if !name.to_lowercase().starts_with("name") => {
                (heading(name.trim_end_matches('s'))?, list)
            }
            _ if key.is_empty() || word.starts_with("with") => return Err(lacking()),
            pair => (key, pair.map_or(word.as_str(), |pair| pair.1)),
        };
        records.retain(|record| list.split(',').any(|item| item == value(record, field)));
    }
    if headings.is_empty() {
        return Err(lacking());
    }
    let top = (!options.contains_key("noheader")).then(|| headings.join("|").replace('+', " "));
    let rows = records.iter().map(|record| {
        headings.iter().map(|heading| value(record, heading)).collect::<Vec<_>>().join("|")
    });
    Ok(Reply::out(top.into_iter().chain(rows).map(|line| line + end).collect::<String>()))
}
