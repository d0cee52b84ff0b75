//! Tests authentication, request limits, and the audit log, logs and metrics that record them.

mod audit;
mod authorization;
mod limits;
mod logs;
mod metrics;
mod requests;
mod rpc;

use std::sync::LazyLock;

use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder};

use crate::support::Cluster;

fn get_http_client() -> &'static Client {
    static CLIENT: LazyLock<Client> = LazyLock::new(|| {
        Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).build().unwrap()
    });
    &CLIENT
}

fn build_request(cluster: &Cluster, method: Method, path: &str) -> RequestBuilder {
    get_http_client().request(method, format!("{}{path}", cluster.url))
}

fn build_get_request(cluster: &Cluster, path: &str) -> RequestBuilder {
    build_request(cluster, Method::GET, path)
}

fn build_post_request(cluster: &Cluster, path: &str, form: &str) -> RequestBuilder {
    build_request(cluster, Method::POST, path)
        .header("content-type", "application/x-www-form-urlencoded")
        .body(form.to_owned())
}

fn send_request(request: RequestBuilder) -> (u16, String) {
    let response = request.send().unwrap();
    (response.status().as_u16(), response.text().unwrap())
}

/// Signs in with `token` and returns the session cookie.
fn sign_in(cluster: &Cluster, token: &str) -> String {
    let response =
        build_post_request(cluster, "/sign-in", &format!("token={token}")).send().unwrap();
    response.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap().to_owned()
}

/// Returns the code spans in the first column of the first table below `heading` in `docs/{page}`.
fn read_documented_names(page: &str, heading: &str) -> Vec<String> {
    let text =
        std::fs::read_to_string(crate::support::get_project_path("docs").join(page)).unwrap();
    let section = text.split_once(&format!("# {heading}\n")).unwrap().1.lines();
    let rows = section.skip_while(|line| !line.starts_with('|')).skip(2);
    let cells = rows.map_while(|row| row.strip_prefix('|')?.split('|').next());
    cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).map(str::to_owned).collect()
}
