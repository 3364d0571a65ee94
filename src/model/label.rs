//! Which script, jar or main class an interpreter runs, from its command line.
//!
//! A label goes into recordings and metrics, and a command line can hold secrets. So a label is only
//! ever the word that the interpreter takes as its program, and only if that looks like a plain name.

use std::borrow::Cow;

const LONGEST_LABEL: usize = 64;
/// Many services have a script of such a name, so its folder is named too.
const COMMON_STEMS: [&str; 9] = [
    "main", "__main__", "app", "index", "server", "run", "manage", "start", "worker",
];
const COMMON_FOLDERS: [&str; 8] = [
    "src", "bin", "dist", "build", "lib", "target", "current", ".",
];

/// Each list of options is parted by spaces.
struct Interpreter {
    /// Without a version: `python` stands for `python3.11` too.
    names: &'static str,
    /// The next word is the option's value.
    takes_value: &'static str,
    /// The program's text is on the command line, so it has no name.
    inline: &'static str,
    /// Its short options can be run together, as in `sh -ec`, or joined to their values.
    has_clusters: bool,
}

/// What an option means for the words after it.
enum Follows<'a> {
    Anything,
    Value,
    /// A long option that is not listed may take a value or not.
    PerhapsValue,
    NoProgram,
    /// Python's `-mNAME`.
    Module(&'a str),
}

/// An option that names the program, such as `-m` or `-jar`, needs no entry, since the next word is it.
const INTERPRETERS: [Interpreter; 8] = [
    Interpreter {
        names: "python pypy platform-python",
        takes_value: "-W -X --check-hash-based-pycs",
        inline: "-c",
        has_clusters: true,
    },
    Interpreter {
        names: "java",
        takes_value: "-cp -classpath --class-path -p --module-path --upgrade-module-path \
                      --add-modules --add-opens --add-exports --add-reads --patch-module \
                      --limit-modules --enable-native-access --source",
        inline: "",
        has_clusters: false,
    },
    Interpreter {
        names: "node nodejs",
        takes_value: "-r --require --import --loader --experimental-loader -C --conditions \
                      --env-file --title",
        inline: "-e -p -pe --eval --print",
        has_clusters: false,
    },
    Interpreter {
        names: "ruby",
        takes_value: "-I -r -C -E",
        inline: "-e",
        has_clusters: true,
    },
    Interpreter {
        names: "perl lua luajit",
        takes_value: "-I",
        inline: "-e -E",
        has_clusters: true,
    },
    Interpreter {
        names: "php",
        takes_value: "-c -d -S -t -z",
        inline: "-r -B -R -E",
        has_clusters: true,
    },
    Interpreter {
        names: "sh bash dash zsh ksh",
        takes_value: "-o -O --rcfile --init-file",
        inline: "-c -s",
        has_clusters: true,
    },
    Interpreter {
        names: "dotnet mono tclsh",
        takes_value: "--runtimeconfig --depsfile -encoding",
        inline: "",
        has_clusters: false,
    },
];

fn lists(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

fn last_part(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn interpreter_called(name: &str) -> Option<&'static Interpreter> {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    INTERPRETERS.iter().find(|it| lists(it.names, stem))
}

/// Whether a process of this name is worth reading the command line of. Node 23 renames itself.
pub fn may_have_one(name: &str) -> bool {
    name == "MainThread" || interpreter_called(name).is_some()
}

impl Interpreter {
    fn after<'a>(&self, option: &'a str) -> Follows<'a> {
        let name = option.split('=').next().unwrap_or(option);
        if option == "-" || lists(self.inline, name) {
            return Follows::NoProgram;
        }
        if lists(self.takes_value, option) {
            return Follows::Value;
        }
        if option.starts_with("--") && name == option {
            return Follows::PerhapsValue;
        }
        if option.starts_with("--") || !self.has_clusters {
            return Follows::Anything;
        }
        for (at, letter) in option.char_indices().skip(1) {
            let short = format!("-{letter}");
            let rest = &option[at + letter.len_utf8()..];
            if lists(self.inline, &short) {
                return Follows::NoProgram;
            } else if lists(self.takes_value, &short) && rest.is_empty() {
                return Follows::Value;
            } else if lists(self.takes_value, &short) {
                break;
            } else if letter == 'm' && lists(self.names, "python") && !rest.is_empty() {
                return Follows::Module(rest);
            }
        }
        Follows::Anything
    }

    fn program<'a>(&self, arguments: &'a [String]) -> Option<&'a str> {
        let mut follows = Follows::Anything;
        for word in arguments {
            follows = match follows {
                Follows::Value => Follows::Anything,
                _ if word.starts_with(['-', '@']) => self.after(word),
                // Such a word could be the program too, and then the next would be its argument.
                Follows::PerhapsValue if !is_script(word) => return None,
                _ => return Some(word),
            };
            match follows {
                Follows::NoProgram => return None,
                Follows::Module(name) => return Some(name),
                _ => {}
            }
        }
        None
    }
}

fn is_script(word: &str) -> bool {
    const ENDINGS: &str = "py js mjs cjs ts jar rb pl php sh lua dll tcl";
    word.rsplit_once('.')
        .is_some_and(|(_, ending)| lists(ENDINGS, ending))
}

fn is_plain(text: &str) -> bool {
    text.chars()
        .all(|c| c.is_alphanumeric() || "._-+$/".contains(c))
}

/// `working_folder` is asked only for a script with a common name and no folder of its own.
pub fn of(words: &[String], working_folder: impl FnOnce() -> Option<String>) -> Option<String> {
    let (command, arguments) = words.split_first()?;
    let path = interpreter_called(last_part(command))?.program(arguments)?;
    if path.contains(['#', ':', ';', '=', '(']) {
        return None;
    }
    let file = last_part(path);
    let label = match file.split_once('.') {
        Some((stem, ending)) if COMMON_STEMS.contains(&stem) && ending.len() <= 3 => {
            match telling_folder(path, working_folder) {
                Some(folder) => format!("{folder}/{file}"),
                None => file.into(),
            }
        }
        _ => without_package(file).into(),
    };
    let has_letter = label.contains(char::is_alphabetic);
    (has_letter && label.len() <= LONGEST_LABEL && is_plain(&label)).then_some(label)
}

/// `nginx`, or `orders.py (python3)`. The label is first, so that a cut leaves what tells most.
pub fn title<'a>(name: &'a str, label: Option<&str>) -> Cow<'a, str> {
    label.map_or(name.into(), |label| format!("{label} ({name})").into())
}

fn telling_folder(path: &str, working_folder: impl FnOnce() -> Option<String>) -> Option<String> {
    fn last_telling(folders: &str) -> Option<String> {
        let mut parts = folders.rsplit('/').take_while(|part| *part != "..");
        let part = parts.find(|part| !part.is_empty() && !COMMON_FOLDERS.contains(part))?;
        Some(part.into())
    }
    let folders = path.rsplit_once('/').map_or("", |(folders, _)| folders);
    let is_elsewhere = path.starts_with('/') || path.contains("..");
    match last_telling(folders) {
        None if !is_elsewhere => last_telling(&working_folder()?),
        found => found,
    }
}

/// `com.example.orders.Main` is `orders.Main`, since a class's own name is often common too.
fn without_package(name: &str) -> &str {
    let is_class = name
        .rsplit('.')
        .next()
        .is_some_and(|last| last.starts_with(char::is_uppercase));
    match name.rmatch_indices('.').nth(1) {
        Some((at, _)) if is_class => &name[at + 1..],
        _ => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn label(line: &str) -> Option<String> {
        let words: Vec<String> = line.split(' ').map(String::from).collect();
        of(&words, || Some("/srv/billing/current".into()))
    }

    #[test]
    fn an_interpreter_is_labelled_by_what_it_runs() {
        for (line, expected) in [
            (
                "/usr/bin/python3.11 -u -X dev /opt/orders.py --port 80",
                "orders.py",
            ),
            ("python3 -m celery worker", "celery"),
            ("python3 -mcelery worker", "celery"),
            ("python3 main.py", "billing/main.py"),
            (
                "node --require tracing /srv/cart/dist/index.js",
                "cart/index.js",
            ),
            (
                "java -Xmx2g -Dkey=secret -jar /opt/search-1.2.jar",
                "search-1.2.jar",
            ),
            (
                "java -cp a.jar:b.jar com.example.orders.Main x",
                "orders.Main",
            ),
            ("bash -euo pipefail backup.sh", "backup.sh"),
            ("python3 -uW ignore w.py", "w.py"),
            ("python3 -Bmtimeit -n 9000", "timeit"),
            ("node --trace-warnings w.js", "w.js"),
        ] {
            assert_eq!(label(line).as_deref(), Some(expected), "{line}");
        }
    }

    #[test]
    fn nothing_else_of_a_command_line_gets_into_a_label() {
        for line in [
            "python3 -c secret",
            "python3 -csecret word",
            "python3 - secret",
            "sh -ec secret",
            "perl -ne secret",
            "node --eval=x secret",
            "node postgres://user:secret@db",
            "perl -0777ne print#/secret w.pl",
            "perl -0777e$x=1 secret",
            "node --redirect-warnings /tmp/secret w.js",
            "mysql secret",
            "python3",
        ] {
            assert_eq!(label(line), None, "{line}");
        }
    }
}
