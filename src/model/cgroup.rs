//! Short names for cgroup paths, and whether one path lies under another.

/// `mysql` for a systemd service, `docker:3f2a9c1b7d4e`, `pod:1a2b3c4d/3f2a9c`, or the last part.
pub fn short_name(path: &str) -> String {
    let parts: Vec<&str> = path.split('/').filter(|part| !part.is_empty()).collect();
    let container = parts.iter().rev().find_map(|part| container_id(part));
    if let Some(pod) = parts
        .iter()
        .rev()
        .find_map(|part| pod_id(part))
        .filter(|_| path.contains("kubepods"))
    {
        return container.map_or_else(
            || format!("pod:{pod}"),
            |id| format!("pod:{pod}/{}", &id[..6]),
        );
    }
    if let Some(id) = container {
        let runtimes = [("libpod", "podman"), ("docker", "docker")];
        let runtime = runtimes
            .iter()
            .find(|(sign, _)| path.contains(sign))
            .map_or("container", |(_, name)| name);
        return format!("{runtime}:{}", &id[..12]);
    }
    let unit = parts.iter().rev().find_map(|part| {
        part.strip_suffix(".service")
            .or(part.strip_suffix(".scope"))
    });
    unit.or(parts.last().copied())
        .map_or_else(|| "/".into(), |name| name.replace("\\x2d", "-"))
}

fn is_unit(part: &str) -> bool {
    part.ends_with(".service") || part.ends_with(".scope")
}

/// The path as far as the container or the service that it lies in. Their own subgroups are theirs.
pub fn owner(path: &str) -> &str {
    let mut container_end = None;
    let mut unit_end = None;
    let mut end = 0;
    for part in path.split_inclusive('/') {
        let name = part.trim_end_matches('/');
        if container_id(name).is_some() {
            container_end = Some(end + name.len());
        } else if is_unit(name) {
            unit_end = Some(end + name.len());
        }
        end += part.len();
    }
    &path[..container_end.or(unit_end).unwrap_or(path.len())]
}

/// The short name, after whatever tells it from its namesakes: `tenant-a/web`, or `c1/nginx` for a
/// service in an LXC container. Slices add nothing, since one systemd has no two units of a name.
pub fn title(path: &str) -> String {
    let name = short_name(path);
    if name.contains(':') {
        return name;
    }
    let above = owner(path).rsplit_once('/').map_or("", |(above, _)| above);
    let mut title = String::new();
    for part in above.split('/') {
        let is_filler = ["", "lxc", "lxc.payload", "payload"].contains(&part);
        if !is_filler && !part.ends_with(".slice") {
            title += short_name(part).trim_start_matches("lxc.payload.");
            title += "/";
        }
    }
    title + &name
}

fn container_id(part: &str) -> Option<&str> {
    part.split(['-', '.', ':'])
        .find(|word| word.len() >= 32 && word.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn pod_id(part: &str) -> Option<&str> {
    let id = part.rsplit_once("pod")?.1.get(..8)?;
    id.bytes()
        .all(|byte| byte.is_ascii_hexdigit())
        .then_some(id)
}

/// Whether `path` is `ancestor` or lies below it.
pub fn is_under(path: &str, ancestor: &str) -> bool {
    path.strip_prefix(ancestor.trim_end_matches('/'))
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_for_systemd_docker_and_kubernetes() {
        let id = "3f2a9c1b7d4e".repeat(5) + "abcd";
        for (path, name) in [
            ("/".to_owned(), "/"),
            ("/system.slice/mysql.service".into(), "mysql"),
            (
                "/system.slice/systemd\\x2dudevd.service/udev".into(),
                "systemd-udevd",
            ),
            (
                "/user.slice/user-1000.slice/session-3.scope".into(),
                "session-3",
            ),
            (format!("/docker/{id}"), "docker:3f2a9c1b7d4e"),
            (
                format!("/system.slice/docker-{id}.scope"),
                "docker:3f2a9c1b7d4e",
            ),
            (
                format!("/kubepods/burstable/pod1a2b3c4d-1111-2222/{id}"),
                "pod:1a2b3c4d/3f2a9c",
            ),
            (
                format!("/kubepods.slice/kubepods-pod1a2b3c4d_11.slice/cri-containerd-{id}.scope"),
                "pod:1a2b3c4d/3f2a9c",
            ),
            ("/batch/nightly".into(), "nightly"),
        ] {
            assert_eq!(short_name(&path), name);
        }
    }

    #[test]
    fn namesakes_have_different_owners_and_titles() {
        for (path, own, name) in [
            ("/", "/", "/"),
            ("/tenant-a/web", "/tenant-a/web", "tenant-a/web"),
            (
                "/system.slice/db.service/pool",
                "/system.slice/db.service",
                "db",
            ),
            (
                "/lxc.payload.c1/system.slice/nginx.service",
                "/lxc.payload.c1/system.slice/nginx.service",
                "c1/nginx",
            ),
        ] {
            assert_eq!((owner(path), &*title(path)), (own, name));
        }
    }

    #[test]
    fn a_sibling_with_the_same_start_is_not_under() {
        assert!(is_under("/a/b", "/a") && is_under("/a", "/a/") && is_under("/a", "/"));
        assert!(!is_under("/ab", "/a"));
    }
}
