//! Validates a request against GitHub's OpenAPI description and identifies its operation.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use boon::{Compiler, Draft, SchemaIndex, Schemas};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::http::{HandlerResult, Reply, Request, enforce_rule, get_array, get_string};
use crate::toolkit;

const API_VERSION: &str = "2022-11-28";

static API_DESCRIPTION: LazyLock<Value> =
    LazyLock::new(|| toolkit::read_octokit_json("openapi/generated/api.github.com.json"));

/// The compiled schemas, keyed by their JSON text.
static SCHEMA_CACHE: Mutex<BTreeMap<String, (Schemas, SchemaIndex)>> = Mutex::new(BTreeMap::new());

pub struct Operation {
    pub id: &'static str,
    pub path_parameters: BTreeMap<&'static str, String>,
    pub body: Value,
}

/// Parses the OpenAPI description in advance, so that it does not delay a test's first request.
pub fn load_description() {
    LazyLock::force(&API_DESCRIPTION);
}

pub fn validate_request(request: &Request, path: &str) -> HandlerResult<Operation> {
    if request.get_header("x-github-api-version") != Some(API_VERSION) {
        return Err(Reply::violation(400, &format!("X-GitHub-Api-Version is not {API_VERSION}")));
    }
    if request.get_header("user-agent").is_none_or(str::is_empty) {
        return Err(Reply::violation(400, "User-Agent is missing"));
    }
    let (operation, path_parameters) = find_route(request.method.as_str(), path)
        .ok_or_else(|| Reply::violation(400, "there is no such route"))?;
    for (name, value) in &path_parameters {
        check_parameter(operation, "path", name, value)?;
    }
    for (name, value) in request.url.query_pairs() {
        check_parameter(operation, "query", &name, &value)?;
    }
    let body = check_body(resolve_reference(&operation["requestBody"]), &request.body)?;
    Ok(Operation { id: get_string(&operation["operationId"]), path_parameters, body })
}

type Bindings = BTreeMap<&'static str, String>;

fn find_route(method: &str, path: &str) -> Option<(&'static Value, Bindings)> {
    let method = method.to_lowercase();
    let segments: Vec<_> = path.split('/').collect();
    let matching_routes =
        API_DESCRIPTION["paths"].as_object()?.iter().filter_map(|(template, methods)| {
            let operation = methods.get(&method)?;
            let template: Vec<_> = template.split('/').collect();
            let bindings = bind_path_parameters(operation, &template, &segments)?;
            Some((template.len() - bindings.len(), (operation, bindings)))
        });
    matching_routes.max_by_key(|(literal_segments, _)| *literal_segments).map(|(_, route)| route)
}

fn bind_path_parameters(
    operation: &'static Value,
    template: &[&'static str],
    path: &[&str],
) -> Option<Bindings> {
    let ([template_segment, template @ ..], [path_segment, remaining_segments @ ..]) =
        (template, path)
    else {
        return (template.is_empty() && path.is_empty()).then(Bindings::new);
    };
    let Some(name) = template_segment.strip_prefix('{').and_then(|name| name.strip_suffix('}'))
    else {
        return if template_segment == path_segment {
            bind_path_parameters(operation, template, remaining_segments)
        } else {
            None
        };
    };
    let is_multi_segment = find_parameter(operation, "path", name)?["x-multi-segment"] == true;
    (1..=if is_multi_segment { path.len() } else { 1 }).find_map(|length| {
        let mut bindings = bind_path_parameters(operation, template, &path[length..])?;
        let value = percent_decode_str(&path[..length].join("/")).decode_utf8_lossy().into_owned();
        bindings.insert(name, value);
        Some(bindings)
    })
}

fn find_parameter(operation: &'static Value, location: &str, name: &str) -> Option<&'static Value> {
    let mut declared_parameters = get_array(&operation["parameters"]).iter().map(resolve_reference);
    declared_parameters.find(|parameter| parameter["in"] == location && parameter["name"] == name)
}

fn check_parameter(
    operation: &'static Value,
    location: &str,
    name: &str,
    value: &str,
) -> HandlerResult<()> {
    let subject = format!("the {location} parameter `{name}`");
    let parameter = find_parameter(operation, location, name)
        .ok_or_else(|| Reply::violation(422, &format!("{subject} is not declared")))?;
    let schema = resolve_reference(&parameter["schema"]);
    let typed_value = serde_json::from_str(value).ok().filter(|_| schema["type"] != "string");
    validate_value(&subject, schema, &typed_value.unwrap_or_else(|| json!(value)))
}

fn check_body(body_spec: &Value, body: &[u8]) -> HandlerResult<Value> {
    if body.is_empty() {
        enforce_rule(body_spec["required"] != true, "the body is missing")?;
        return Ok(Value::Null);
    }
    let schema = &body_spec["content"]["application/json"]["schema"];
    enforce_rule(!schema.is_null(), "this route accepts no body")?;
    let body = serde_json::from_slice(body)
        .map_err(|error| Reply::violation(400, &format!("the body is not JSON: {error}")))?;
    validate_value("the body", schema, &body)?;
    Ok(body)
}

fn validate_value(subject: &str, schema: &Value, value: &Value) -> HandlerResult<()> {
    let mut cache = SCHEMA_CACHE.lock().unwrap_or_else(PoisonError::into_inner);
    let (schemas, index) =
        cache.entry(schema.to_string()).or_insert_with(|| compile_schema(schema));
    schemas
        .validate(value, *index)
        .map_err(|error| Reply::violation(422, &format!("{subject} is invalid: {error:#}")))
}

fn compile_schema(schema: &Value) -> (Schemas, SchemaIndex) {
    const LOCATION: &str = "urn:github:request";
    let (mut compiler, mut schemas) = (Compiler::new(), Schemas::new());
    // Draft 4 is the JSON Schema version that is closest to OpenAPI 3.0.
    compiler.set_default_draft(Draft::V4);
    compiler.enable_format_assertions();
    compiler.add_resource(LOCATION, convert_to_json_schema(schema)).expect("a new resource");
    let index = compiler.compile(LOCATION, &mut schemas).expect("GitHub's schema compiles");
    (schemas, index)
}

/// Converts an OpenAPI schema to JSON Schema: inlines references and replaces `nullable`, which
/// JSON Schema does not support.
fn convert_to_json_schema(schema: &Value) -> Value {
    match resolve_reference(schema) {
        Value::Array(subschemas) => subschemas.iter().map(convert_to_json_schema).collect(),
        Value::Object(fields) => {
            let converted_schema: Value = fields
                .iter()
                .map(|(name, subschema)| (name.clone(), convert_to_json_schema(subschema)))
                .collect();
            if converted_schema["nullable"] == true {
                json!({ "anyOf": [{ "type": "null" }, converted_schema] })
            } else {
                converted_schema
            }
        }
        scalar => scalar.clone(),
    }
}

fn resolve_reference(value: &Value) -> &Value {
    match value["$ref"].as_str().and_then(|target| target.strip_prefix('#')) {
        Some(pointer) => {
            resolve_reference(API_DESCRIPTION.pointer(pointer).expect("a reference resolves"))
        }
        None => value,
    }
}
