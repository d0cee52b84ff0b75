//! Pagination of list responses, with `Link` headers.

use serde_json::{Value, json};

use super::RequestContext;
use crate::http::{HandlerResult, Reply};

impl RequestContext<'_> {
    pub fn paginate(&self, items: Vec<Value>) -> HandlerResult {
        self.paginate_with(items, |page| json!(page))
    }

    /// Returns a page of `items` in the field `field` of an object that also has `total_count`.
    pub fn paginate_with_count(&self, field: &str, items: Vec<Value>) -> HandlerResult {
        let total_count = items.len();
        self.paginate_with(items, |page| json!({ "total_count": total_count, field: page }))
    }

    /// Returns a page of `items` that starts at the cursor in the query parameter `parameter`, so
    /// that new items do not shift the pages.
    pub fn paginate_by_cursor(&self, parameter: &str, items: Vec<Value>) -> HandlerResult {
        let format_cursor = |item: &Value| format!("v1_{}", item["id"]);
        let start_index = match self.request.get_query_parameter(parameter) {
            None => Some(0),
            Some(cursor) => items.iter().position(|item| format_cursor(item) == cursor),
        };
        let remaining_items =
            &items[start_index.ok_or_else(|| Reply::violation(400, "the cursor is unknown"))?..];
        let (page, next_items) =
            remaining_items.split_at(self.get_page_size().min(remaining_items.len()));
        let next_page = next_items.first().map(|item| (parameter, format_cursor(item)));
        Ok(self.build_page_reply(json!(page), next_page))
    }

    fn paginate_with(
        &self,
        items: Vec<Value>,
        render_body: impl Fn(&[Value]) -> Value,
    ) -> HandlerResult {
        let page_number = self.parse_positive_parameter("page").unwrap_or(1);
        let mut pages = items.chunks(self.get_page_size()).skip(page_number - 1);
        let page = pages.next().unwrap_or_default();
        Ok(self.build_page_reply(
            render_body(page),
            pages.next().map(|_| ("page", (page_number + 1).to_string())),
        ))
    }

    fn get_page_size(&self) -> usize {
        self.parse_positive_parameter("per_page").unwrap_or(30).min(100)
    }

    fn parse_positive_parameter(&self, parameter: &str) -> Option<usize> {
        self.request.get_query_parameter(parameter)?.parse().ok().filter(|number| *number > 0)
    }

    fn build_page_reply(&self, body: Value, next_page: Option<(&str, String)>) -> Reply {
        let reply = Reply::json(200, body);
        let Some((parameter, value)) = next_page else { return reply };
        let other_parameters = self.request.url.query_pairs().filter(|(name, _)| name != parameter);
        let mut url = self.request.url.clone();
        url.query_pairs_mut().clear().extend_pairs(other_parameters).append_pair(parameter, &value);
        reply.with_header("link", format!("<{url}>; rel=\"next\""))
    }
}
