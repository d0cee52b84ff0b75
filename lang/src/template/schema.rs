//! The schema types that describe the structure of a YAML file.

#[derive(Debug)]
pub(crate) enum Schema {
    Any,
    Null,
    Bool,
    Number,
    /// Any scalar, converted to a string.
    Text,
    NonEmpty,
    /// One of the listed strings.
    Keyword(&'static [&'static str]),
    /// An expression, with or without `${{ }}`.
    Condition,
    Sequence(&'static Schema),
    Mapping(Mapping),
    OneOf(&'static [Schema]),
    /// Allows the listed contexts and functions in this node and its descendants.
    WithContexts(&'static [&'static str], &'static Schema),
}

#[derive(Debug)]
pub(crate) struct Mapping {
    pub keys: &'static [(&'static str, Schema)],
    pub required_keys: &'static [&'static str],
    /// The schema for the values of unlisted keys. If `None`, unlisted keys are errors.
    pub additional_values: Option<&'static Schema>,
}

pub(crate) const TEXT_MAP: Schema = define_map(&Schema::Text);
pub(crate) const LIST: Schema = Schema::Sequence(&Schema::NonEmpty);
pub(crate) const STRING_OR_LIST: Schema = Schema::OneOf(&[Schema::NonEmpty, LIST]);
pub(crate) const SCALAR: Schema = Schema::OneOf(&[Schema::Bool, Schema::Number, Schema::Text]);

pub(crate) const fn define_record(
    required_keys: &'static [&'static str],
    keys: &'static [(&'static str, Schema)],
) -> Schema {
    Schema::Mapping(Mapping { keys, required_keys, additional_values: None })
}

pub(crate) const fn define_open_record(
    keys: &'static [(&'static str, Schema)],
    additional_values: &'static Schema,
) -> Schema {
    Schema::Mapping(Mapping {
        keys,
        required_keys: &[],
        additional_values: Some(additional_values),
    })
}

pub(crate) const fn define_map(values: &'static Schema) -> Schema {
    define_open_record(&[], values)
}

impl Schema {
    /// Returns the alternatives that a node may match, with `OneOf` and `WithContexts` flattened.
    pub(super) fn list_alternatives(&'static self) -> Vec<&'static Schema> {
        match self {
            Self::OneOf(schemas) => schemas.iter().flat_map(Self::list_alternatives).collect(),
            Self::WithContexts(_, inner_schema) => inner_schema.list_alternatives(),
            schema => vec![schema],
        }
    }

    pub(super) fn describe(&self) -> String {
        match self {
            Self::Any => "any value".into(),
            Self::Null => "nothing".into(),
            Self::Bool => "true or false".into(),
            Self::Number => "a number".into(),
            Self::Text => "text".into(),
            Self::NonEmpty => "text that is not empty".into(),
            Self::Keyword(keywords) => keywords
                .iter()
                .map(|keyword| format!("'{keyword}'"))
                .collect::<Vec<_>>()
                .join(" or "),
            Self::Condition => "a condition".into(),
            Self::Sequence(_) => "a list".into(),
            Self::Mapping(_) => "a mapping".into(),
            Self::OneOf(schemas) => {
                schemas.iter().map(Self::describe).collect::<Vec<_>>().join(" or ")
            }
            Self::WithContexts(_, inner_schema) => inner_schema.describe(),
        }
    }
}

impl Mapping {
    pub(super) fn get_value_schema(&self, name: &str) -> Option<&'static Schema> {
        self.keys.iter().find(|entry| entry.0 == name).map(|entry| &entry.1)
    }
}
