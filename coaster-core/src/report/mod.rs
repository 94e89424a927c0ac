//! Self-contained HTML pages. The template macro escapes all text, so users' words stay words.

pub mod chart;
mod run;
mod usage;

use maud::{DOCTYPE, Markup, PreEscaped, html};
pub(crate) use run::run_page;

const STYLE: &str = "
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2rem; font-size: 1.15rem }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem; border-bottom: 1px solid #dde2e8; overflow-wrap: break-word }
pre { white-space: pre-wrap; overflow-wrap: anywhere; margin: .3rem 0; font-size: 13px }
figure { margin: .6rem 0 } svg { width: 100%; font-size: 12px } .note { color: #5a6572 }
.key { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 1em }
.facts th { width: 6rem; font-weight: 400; color: #5a6572 } .facts td { overflow-wrap: anywhere } .facts th.fail { color: #b3261e; font-weight: 600 }
.wide { overflow-x: auto } .upright { writing-mode: vertical-rl; rotate: 180deg; white-space: nowrap; font-weight: 600 }
.pass { color: #14703a } .warn, .skip { color: #8a6100 } .fail { color: #b3261e; font-weight: 600 }
";

pub fn page(title: &str, body: &Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                style { (PreEscaped(STYLE)) }
            }
            body { h1 { (title) } (body) }
        }
    };
    coaster_engine::text::printable(&page.into_string())
}
