//! The calls that the engine makes on a site, in a form that can cross a relay's link.

use coaster_engine::problem::{Problem, Result};
use coaster_engine::site::SiteCapacity;
use coaster_engine::{Event, JobRef, Listing, Order, Poll, Refusal, RefusalKind, SiteId, Trace};
use coaster_protocol::PilotId;
use serde::{Deserialize, Serialize};

use super::Agent;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Call {
    Prepare,
    /// With other settings, in JSON.
    Reconfigure {
        settings: String,
        is_trial: bool,
    },
    ExpectedStart(String),
    Describe(Vec<Order>),
    Submit(Order),
    Poll(Poll),
    Inspect(Vec<PilotId>),
    Cancel(Vec<JobRef>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Response {
    Prepared(Result<Box<SiteCapacity>>),
    ExpectedStart(Option<String>),
    Described(String),
    Submitted(PilotId, Result<String, Refusal>),
    Polled(Result<Vec<Listing>, String>),
    Inspected(Vec<Trace>),
    Cancelled(bool),
}

impl Call {
    pub(crate) async fn on(self, agent: &Agent) -> Response {
        match self {
            Call::Prepare => Response::Prepared(agent.prepare().await.map(Box::new)),
            Call::Reconfigure { settings, is_trial } => {
                Response::Prepared(agent.reconfigure(settings, is_trial).await.map(Box::new))
            }
            Call::ExpectedStart(job) => Response::ExpectedStart(agent.expected_start(&job).await),
            Call::Describe(orders) => Response::Described(agent.describe(&orders)),
            Call::Submit(order) => Response::Submitted(order.first, agent.submit(&order).await),
            Call::Poll(poll) => Response::Polled(agent.poll(&poll).await),
            Call::Inspect(pilots) => Response::Inspected(agent.inspect(pilots).await),
            Call::Cancel(jobs) => Response::Cancelled(agent.cancel(&jobs).await),
        }
    }

    /// For a call that may or may not have been carried out.
    pub(crate) fn failed(&self, problem: Problem) -> Response {
        match self {
            Call::Prepare | Call::Reconfigure { .. } => Response::Prepared(Err(problem)),
            Call::ExpectedStart(_) => Response::ExpectedStart(None),
            Call::Describe(_) => Response::Described(problem.to_string()),
            Call::Submit(order) => Response::Submitted(
                order.first,
                Err(Refusal { kind: RefusalKind::Outage, problem }),
            ),
            Call::Poll(_) => Response::Polled(Err(problem.what)),
            Call::Inspect(_) => Response::Inspected(Vec::new()),
            Call::Cancel(_) => Response::Cancelled(false),
        }
    }
}

impl Response {
    pub(crate) fn into_event(self, site: SiteId) -> Option<Event> {
        Some(match self {
            Response::Prepared(capacity) => Event::Surveyed(site, capacity),
            Response::Described(_) | Response::ExpectedStart(_) => return None,
            Response::Submitted(first, answer) => Event::Submitted(first, answer),
            Response::Polled(answer) => Event::Polled(site, answer),
            Response::Inspected(traces) => Event::Inspected(site, traces),
            Response::Cancelled(succeeded) => Event::CancelReturned(site, succeeded),
        })
    }
}
