//! The calls that the engine makes on a site, and who answers them: an agent here, or the one in a
//! remote site's relay.

use std::rc::Rc;

use coaster_engine::problem::{Problem, Result};
use coaster_engine::site::SiteCapacity;
use coaster_engine::{Event, JobRef, Listing, Order, Poll, Refusal, RefusalKind, SiteId, Trace};
use coaster_protocol::PilotId;
use serde::{Deserialize, Serialize};

use crate::agent::Agent;
use crate::relay::Remote;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    Prepare,
    Describe(Vec<Order>),
    Submit(Order),
    Poll(Poll),
    Inspect(Vec<PilotId>),
    Cancel(Vec<JobRef>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Response {
    Prepared(Result<Box<SiteCapacity>>),
    Described(String),
    Submitted(PilotId, Result<String, Refusal>),
    Polled(Result<Vec<Listing>, String>),
    Inspected(Vec<Trace>),
    Cancelled(bool),
}

impl Call {
    pub async fn on(self, agent: &Agent) -> Response {
        match self {
            Call::Prepare => Response::Prepared(agent.prepare().await.map(Box::new)),
            Call::Describe(orders) => Response::Described(agent.describe(&orders)),
            Call::Submit(order) => Response::Submitted(order.first, agent.submit(&order).await),
            Call::Poll(poll) => Response::Polled(agent.poll(&poll).await),
            Call::Inspect(pilots) => Response::Inspected(agent.inspect(pilots).await),
            Call::Cancel(jobs) => Response::Cancelled(agent.cancel(&jobs).await),
        }
    }

    /// For a call that may or may not have been carried out.
    pub fn failed(&self, problem: Problem) -> Response {
        match self {
            Call::Prepare => Response::Prepared(Err(problem)),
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
    pub fn into_event(self, site: SiteId) -> Option<Event> {
        Some(match self {
            Response::Prepared(offer) => Event::Surveyed(site, offer),
            Response::Described(_) => return None,
            Response::Submitted(first, answer) => Event::Submitted(first, answer),
            Response::Polled(answer) => Event::Polled(site, answer),
            Response::Inspected(traces) => Event::Inspected(site, traces),
            Response::Cancelled(succeeded) => Event::CancelReturned(site, succeeded),
        })
    }
}

#[derive(Clone)]
pub enum Gateway {
    Near(Rc<Agent>),
    Far(Rc<Remote>),
}

impl Gateway {
    pub async fn call(&self, call: Call) -> Response {
        match self {
            Gateway::Near(agent) => call.on(agent).await,
            Gateway::Far(remote) => remote.call(call).await,
        }
    }

    /// Finds out what the site offers, and readies it for pilots.
    pub async fn prepare(&self) -> Result<SiteCapacity> {
        match self.call(Call::Prepare).await {
            Response::Prepared(offer) => offer.map(|offer| *offer),
            _ => Err(Problem::new("the relay answered another question")),
        }
    }

    /// The scripts and commands of these orders.
    pub async fn describe(&self, orders: Vec<Order>) -> String {
        match self.call(Call::Describe(orders)).await {
            Response::Described(text) => text,
            _ => String::new(),
        }
    }

    /// Lets a remote site's relay clear up and go.
    pub async fn dismiss(&self, keeps_logs: bool) {
        if let Gateway::Far(remote) = self {
            remote.dismiss(keeps_logs).await;
        }
    }
}
