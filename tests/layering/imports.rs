//! Finds which files of a crate use items of which others. To declare or re-export a module is not to use it, and tests
//! do not count.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::{
    Attribute, Item, ItemUse, UseTree, Visibility,
    visit::{self, Visit},
};

/// A path from the crate's root.
pub type Module = Vec<String>;
pub type Graph = BTreeMap<Module, BTreeSet<Module>>;

/// A path as it is written.
type Written = Vec<String>;

#[derive(Default)]
struct File {
    /// The names of the items that it defines.
    items: BTreeSet<String>,
    /// What each name from a `use` stands for. A glob is named `*`.
    aliases: Vec<(String, Written)>,
    paths: Vec<Written>,
}

pub fn read(source: &Path) -> Graph {
    let mut files = BTreeMap::new();
    parse(source, Module::new(), &mut files);
    let imports = |(module, file): (&Module, &File)| {
        let used = file.paths.iter().filter_map(|path| resolve(&files, module, path));
        (module.clone(), used.filter(|(other, is_item)| *is_item && other != module).map(|(other, _)| other).collect())
    };
    files.iter().map(imports).collect()
}

fn parse(source: &Path, module: Module, files: &mut BTreeMap<Module, File>) {
    let stem = source.join(module.join("/"));
    let names = [stem.join("lib.rs"), stem.join("mod.rs"), stem.with_extension("rs")];
    let text = names.iter().find_map(|name| fs::read_to_string(name).ok()).unwrap();
    let mut file = File::default();
    for item in syn::parse_file(&text).unwrap().items {
        match &item {
            Item::Mod(child) if is_test(&child.attrs) => {}
            Item::Mod(child) if child.content.is_none() => {
                parse(source, [&module[..], &[child.ident.to_string()]].concat(), files);
            }
            _ => {
                file.items.extend(name(&item));
                file.visit_item(&item);
            }
        }
    }
    files.insert(module, file);
}

fn is_test(attributes: &[Attribute]) -> bool {
    let is_cfg_test = |list: &syn::MetaList| list.path.is_ident("cfg") && list.tokens.to_string() == "test";
    attributes.iter().any(|attribute| attribute.meta.require_list().is_ok_and(is_cfg_test))
}

fn name(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}

impl Visit<'_> for File {
    fn visit_item_use(&mut self, item: &ItemUse) {
        let known = self.aliases.len();
        flatten(&item.tree, Written::new(), &mut self.aliases);
        if matches!(item.vis, Visibility::Inherited) {
            self.paths.extend(self.aliases[known..].iter().map(|(_, path)| path.clone()));
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn flatten(tree: &UseTree, prefix: Written, aliases: &mut Vec<(String, Written)>) {
    let with = |name: &syn::Ident| [&prefix[..], &[name.to_string()]].concat();
    match tree {
        UseTree::Path(path) => flatten(&path.tree, with(&path.ident), aliases),
        UseTree::Group(group) => group.items.iter().for_each(|tree| flatten(tree, prefix.clone(), aliases)),
        UseTree::Name(name) if name.ident == "self" => aliases.push((prefix.last().unwrap().clone(), prefix)),
        UseTree::Name(name) => aliases.push((name.ident.to_string(), with(&name.ident))),
        UseTree::Rename(rename) => aliases.push((rename.rename.to_string(), with(&rename.ident))),
        UseTree::Glob(_) => aliases.push(("*".into(), prefix)),
    }
}

/// The module that a path leads to, and whether the path names an item there and not the module itself. `None` for
/// local names and those of other crates.
fn resolve(files: &BTreeMap<Module, File>, from: &Module, path: &[String]) -> Option<(Module, bool)> {
    let mut module = from.clone();
    for (depth, name) in path.iter().enumerate() {
        let (child, file) = ([&module[..], std::slice::from_ref(name)].concat(), &files[&module]);
        let follow = |written: &Written| resolve(files, &module, &[written, &path[depth + 1..]].concat());
        match name.as_str() {
            "crate" => module.clear(),
            "super" => _ = module.pop(),
            "self" => {}
            _ if files.contains_key(&child) => module = child,
            _ if file.items.contains(name) => return Some((module, true)),
            _ => {
                if let Some((_, written)) =
                    file.aliases.iter().find(|(alias, written)| alias == name && written[0] != *name)
                {
                    return follow(written);
                }
                let mut globs = file.aliases.iter().filter(|(alias, _)| alias == "*" && depth > 0);
                let defines = |(source, _): &(Module, bool)| files[source].items.contains(name);
                let globbed = globs.find_map(|(_, written)| resolve(files, &module, written).filter(defines));
                // What is left, in another module, is an item that a macro defines.
                return globbed
                    .map(|(source, _)| source)
                    .or((depth > 0).then_some(module))
                    .map(|source| (source, true));
            }
        }
    }
    Some((module, false))
}
