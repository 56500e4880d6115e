//! Holds the top-level modules of `lockgrad-graph` to the layers that its `lib.rs` declares.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// The only modules that may import each other.
const CYCLE: [&str; 4] = ["engine", "graph", "op", "var"];

fn list_files(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| list_files(entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

fn read_code(path: &Path) -> String {
    let source = fs::read_to_string(path).unwrap();
    source.lines().map(|line| line.split("//").next().unwrap()).collect::<Vec<_>>().join("\n")
}

/// Returns the first segment of each path at the start of `text`, which is one path or a list in braces.
fn list_first_segments(text: &str) -> Vec<&str> {
    let paths = text
        .strip_prefix('{')
        .map_or(vec![text], |list| list[..list.find('}').unwrap()].split(',').collect());
    let segments = paths
        .into_iter()
        .filter_map(|path| path.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next());
    segments.filter(|segment| !segment.is_empty()).collect()
}

/// Returns the modules that each top-level module refers to, directly or through a re-export.
fn find_imports() -> BTreeMap<String, BTreeSet<String>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/graph/src");
    let library = read_code(&root.join("lib.rs"));
    let modules =
        Vec::from_iter(library.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')));
    let mut owners = BTreeMap::from_iter(modules.iter().map(|&module| (module, module)));
    for (module, names) in library.split("pub use ").filter_map(|export| export.split_once("::")) {
        owners.extend(list_first_segments(names).into_iter().map(|name| (name, module)));
    }
    let find_module_imports = |module: &str| {
        let code = String::from_iter(list_files(root.join(module)).iter().map(|path| read_code(path)));
        let names = code.split("crate::").skip(1).flat_map(list_first_segments);
        let imported =
            names.map(|name| owners[name]).filter(|owner| *owner != module && modules.contains(owner));
        imported.map(String::from).collect()
    };
    modules.iter().map(|&module| (module.to_owned(), find_module_imports(module))).collect()
}

fn find_reachable<'a>(imports: &'a BTreeMap<String, BTreeSet<String>>, module: &str) -> BTreeSet<&'a str> {
    let (mut reached, mut stack) = (BTreeSet::new(), Vec::from_iter(&imports[module]));
    while let Some(next) = stack.pop() {
        if reached.insert(next.as_str()) {
            stack.extend(&imports[next]);
        }
    }
    reached
}

#[test]
fn only_four_modules_form_an_import_cycle() {
    let imports = find_imports();
    let cyclic = imports.keys().filter(|module| find_reachable(&imports, module).contains(module.as_str()));
    assert_eq!(Vec::from_iter(cyclic), CYCLE, "{imports:#?}");
}

#[test]
fn planning_and_execution_are_independent() {
    let imports = find_imports();
    let planning_imports = find_reachable(&imports, "plan");
    assert!(
        planning_imports.contains("record") && !planning_imports.contains("backend"),
        "{planning_imports:?}"
    );
    assert!(
        imports["backend"].contains("plan") && !imports["backend"].contains("record"),
        "{:?}",
        imports["backend"]
    );
}
