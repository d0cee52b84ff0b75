//! Renders a job's Markdown summary as HTML. Embedded HTML is escaped.

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

pub fn to_html(markdown: &str) -> String {
    let events = Parser::new_ext(markdown, Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH)
        .map(|event| match event {
            Event::Html(text) | Event::InlineHtml(text) => Event::Text(text),
            // Images are converted to links, because loading one would disclose the viewer to
            // another host.
            Event::Start(
                Tag::Link { link_type, dest_url, title, id }
                | Tag::Image { link_type, dest_url, title, id },
            ) => {
                let is_http = dest_url.starts_with("https://") || dest_url.starts_with("http://");
                Event::Start(Tag::Link {
                    link_type,
                    dest_url: if is_http { dest_url } else { "#".into() },
                    title,
                    id,
                })
            }
            Event::End(TagEnd::Image) => Event::End(TagEnd::Link),
            event => event,
        });
    let mut html = String::new();
    pulldown_cmark::html::push_html(&mut html, events);
    html
}
