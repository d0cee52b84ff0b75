//! Endpoints for the log of the App's webhook deliveries.

use serde_json::{Value, json};

use super::RequestContext;
use crate::http::{HandlerResult, Reply, merge_objects};
use crate::webhooks::Delivery;

pub fn list_deliveries(context: &mut RequestContext) -> HandlerResult {
    context.require_app()?;
    let matching_deliveries = context.state.webhooks.deliveries.iter().rev().filter(|delivery| {
        context
            .matches_filter("status", if delivery.has_succeeded() { "success" } else { "failure" })
    });
    context.paginate_by_cursor("cursor", matching_deliveries.map(Delivery::to_json).collect())
}

pub fn get_delivery(context: &mut RequestContext) -> HandlerResult {
    context.require_app()?;
    let id = context.parse_numeric_parameter("delivery_id")?;
    let delivery = context.state.webhooks.deliveries.iter().find(|delivery| delivery.id == id);
    let delivery = delivery.ok_or_else(Reply::not_found)?;
    let headers = Value::from_iter(delivery.build_headers());
    let details = json!({
        "request": { "headers": headers, "payload": delivery.payload },
        "response": { "headers": null, "payload": null },
    });
    Ok(Reply::json(200, merge_objects(delivery.to_json(), details)))
}
