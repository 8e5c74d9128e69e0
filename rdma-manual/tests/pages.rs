//! What rustdoc does not check: links, the tags of code blocks, and quoted messages.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use self::pages::{files, pages, root};

#[path = "../src/pages.rs"]
mod pages;

fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap()
}

fn parse(text: &str) -> Parser<'_> {
    Parser::new_ext(text, Options::ENABLE_TABLES)
}

/// The anchors that GitHub gives a page's headings.
fn anchors(text: &str) -> HashSet<String> {
    let (mut anchors, mut words) = (HashSet::new(), String::new());
    for event in parse(text) {
        match event {
            Event::Start(Tag::Heading { .. }) => words.clear(),
            Event::Text(more) | Event::Code(more) => words += &more,
            Event::End(TagEnd::Heading(_)) => {
                let mut anchor = words.to_lowercase().replace(' ', "-");
                anchor.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
                let repeats = (1..).map(|count| format!("{anchor}-{count}"));
                let mut names = [anchor.clone()].into_iter().chain(repeats);
                anchors.extend(names.find(|name| !anchors.contains(name)));
            }
            _ => {}
        }
    }
    anchors
}

/// The file and the anchor of each relative link and image.
fn links(page: &Path) -> Vec<(PathBuf, String)> {
    let link = |event| match event {
        Event::Start(Tag::Link { dest_url: to, .. } | Tag::Image { dest_url: to, .. })
            if !to.contains("://") =>
        {
            let (file, anchor) = to.split_once('#').unwrap_or((&to, ""));
            let file = if file.is_empty() { page.into() } else { page.with_file_name(file) };
            Some((file, anchor.to_owned()))
        }
        _ => None,
    };
    parse(&read(page)).filter_map(link).collect()
}

#[test]
fn links_and_anchors_resolve() {
    let mut broken = Vec::new();
    for page in pages() {
        for (file, anchor) in links(&page) {
            if !(file.exists() && (anchor.is_empty() || anchors(&read(&file)).contains(&anchor))) {
                broken.push(format!("{}: {}#{anchor}", page.display(), file.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_leads_to_every_page() {
    let mut others = pages();
    let linked = links(&others.remove(0));
    others.retain(|page| linked.iter().all(|(file, _)| file != page));
    assert!(others.is_empty(), "the README's table lacks {others:#?}");
}

#[test]
fn every_code_block_is_compiled_or_names_another_language() {
    for page in pages() {
        for event in parse(&read(&page)) {
            let Event::Start(Tag::CodeBlock(kind)) = event else { continue };
            let tag = if let CodeBlockKind::Fenced(tag) = &kind { &tag[..] } else { "" };
            let escapes = tag.is_empty() || tag == "rs" || tag.contains("ignore");
            assert!(!escapes, "{} has a code block tagged {tag:?}", page.display());
        }
    }
}

/// A row of that page starts with a message, in which `…` stands for what varies.
#[test]
fn troubleshooting_quotes_real_messages() {
    let sources =
        ["rdma", "rdma-soft", "rdma-sys"].map(|it| files(&root().join(it).join("src"), "rs"));
    let sources: String = sources.concat().iter().map(|file| read(file)).collect();
    let sources: String = sources.split("\\\n").map(str::trim_start).collect();

    let page = read(&root().join("docs/troubleshooting.md"));
    let messages = page.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next());
    let pieces: Vec<_> = messages.flat_map(|message| message.split('…')).map(str::trim).collect();
    assert!(pieces.len() > 20, "the page's tables have changed their shape");
    let stale: Vec<_> = pieces.iter().filter(|piece| !sources.contains(**piece)).collect();
    assert!(stale.is_empty(), "no message has {stale:#?}");
}
