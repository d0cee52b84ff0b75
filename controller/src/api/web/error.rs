//! Renders an [`ApiError`] as an HTML page or as a JSON object.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::json;

use super::pages::{ErrorPage, Layout, render_page};
use crate::api::ApiError;

/// An error that is rendered as an HTML page.
pub struct PageError(pub ApiError);

/// An error that is rendered as `{"message": ...}`.
pub struct JsonError(pub ApiError);

impl<E: Into<ApiError>> From<E> for PageError {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl<E: Into<ApiError>> From<E> for JsonError {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for PageError {
    fn into_response(self) -> Response {
        let page = ErrorPage { layout: Layout::without_user(), message: &self.0.to_string() };
        render_page(self.0.to_http_status(), &page)
    }
}

impl IntoResponse for JsonError {
    fn into_response(self) -> Response {
        (self.0.to_http_status(), Json(json!({ "message": self.0.to_string() }))).into_response()
    }
}
