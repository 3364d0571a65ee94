#!/bin/sh
# The real programs of the hardware benchmark. Each runs until it is ended, in the present folder.
#   programs.sh prepare      makes their files
#   programs.sh run NAME     becomes the program
#   programs.sh load NAME    becomes its client, if it is a server. Servers listen on loopback only.
set -eu
port=7391
again() { yes "$1" | head -n 3000; }

prepare() {
    mkdir -p tree www db
    for folder in $(seq 40); do
        mkdir -p tree/$folder
        for file in $(seq 50); do seq $folder $((folder + file * 9)) >tree/$folder/$file.txt; done
    done
    find tree -type f >once.list
    for _ in $(seq 1000); do cat once.list; done >files.list
    seq 300 >www/index.html
    rm -f rows.db
    sqlite3 rows.db "create table t(id integer primary key, name);
        insert into t select value, hex(randomblob(40)) from generate_series(1, 200000)"
    cat >nginx.conf <<END
daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http { access_log off; keepalive_requests 1000000; server { listen 127.0.0.1:$port; root www; } }
END
    cat >lighttpd.conf <<END
server.document-root = "$PWD/www"
server.bind = "127.0.0.1"
server.port = $port
END
}

run() {
    case $1 in
    dd) exec dd if=/dev/zero of=/dev/null bs=512 ;;
    redis) exec redis-server --port $port --bind 127.0.0.1 --save '' ;;
    nginx) exec nginx -p "$PWD" -e stderr -c nginx.conf ;;
    python-json) exec python3 -c 'import itertools, json, os
for i in itertools.count():
    os.write(1, (json.dumps({"id": i, "name": f"user{i}", "tags": ["a", "b"]}) + "\n").encode())' ;;
    python-files) exec python3 -c 'for line in open("files.list"):
    with open(line.strip()) as file: len(file.read().split())' ;;
    sqlite) exec sqlite3 rows.db "pragma cache_size = 20; select sum(length(
        (select name from t where id = 1 + value * 7919 % 200000))) from generate_series(1, 1e9)" ;;
    find) exec find $(again tree) -size +99 ;;
    php) exec php -r 'for ($i = 0;; $i++) fwrite(STDOUT, sprintf("%d %s\n", $i, md5("k$i")));' ;;
    node-files) exec node -e 'const fs = require("fs"), names = fs.readFileSync("once.list", "utf8")
        .trim().split("\n"); for (;;) for (const name of names) fs.readFileSync(name, "utf8")' ;;
    wc) tr "\n" "\0" <files.list >names.list
        exec wc -l --files0-from=- <names.list ;;

    memcached) exec memcached -u "$(id -un)" -l 127.0.0.1 -p $port -t 1 ;;
    lighttpd) exec lighttpd -D -f lighttpd.conf ;;
    node-http) exec node -e 'require("http").createServer((request, reply) =>
        reply.end(JSON.stringify({url: request.url}))).listen('$port', "127.0.0.1")' ;;
    mariadb) exec mariadbd --no-defaults --user="$(id -un)" --datadir="$PWD/db" --skip-grant-tables \
        --skip-networking --socket="$PWD/db/socket" --innodb-flush-log-at-trx-commit=0 ;;
    perl) exec perl -e 'for ($i = 0;; $i++) { $line = "GET /item/$i 200"; $line =~ s/(\d+)/<$1>/;
        $seen{$i % 1000}++; syswrite STDOUT, "$line\n" }' ;;
    ruby) exec ruby -e '$stdout.sync = true
        (0..).each { |i| $stdout.write({id: i, name: "user#{i}"}.inspect + "\n") }' ;;
    tcl) echo 'fconfigure stdout -buffering line
        for {set i 0} 1 {incr i} { puts [format "%d %s" $i [string toupper "row $i"]] }' >rows.tcl
        exec tclsh rows.tcl ;;
    tar) exec tar --hard-dereference -cf /dev/zero $(again tree) ;;
    grep) exec grep -r -c 'needle[0-9]' $(again tree) ;;
    git) exec git hash-object --stdin-paths <files.list ;;
    esac
}

load() {
    case $1 in
    redis) exec redis-benchmark -h 127.0.0.1 -p $port -q -t set -r 10000 -n 1000000000 ;;
    nginx | lighttpd | node-http) exec wrk -t 1 -c 32 -d 60 http://127.0.0.1:$port/index.html ;;
    memcached) exec memcaslap -s 127.0.0.1:$port -T 1 -c 32 -t 60s -X 100 ;;
    mariadb) exec mariadb-slap --no-defaults --socket="$PWD/db/socket" --no-drop --delimiter=';' \
        --create-schema="run$$" --number-of-queries=100000000 --query='select v from t where id = 2' \
        --create='create table t(id int primary key, v text); insert into t values (1, "a"), (2, "b")' ;;
    esac
}

"$@"
