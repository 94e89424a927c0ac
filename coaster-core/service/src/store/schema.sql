-- Format 5. A change needs a step in format.rs, and a run of the new format among the fixtures.

-- JSON values: `run`, `invocation`, `tally`, and perhaps `core_env`, `awaits_stdin`, `is_service`,
-- `task_files`, `retired`, `is_cancelled`, `ending`, `start`, `schedulers`, `changed_keys` and `is_stopping`.
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

-- `env` is NAME=value, each ended by NUL. `defaults` is JSON, for what tasks leave unsaid.
CREATE TABLE submissions (
    id INTEGER PRIMARY KEY, directory BLOB NOT NULL, env BLOB NOT NULL, defaults TEXT NOT NULL,
    umask INTEGER
);

CREATE TABLE shapes (id INTEGER PRIMARY KEY, shape TEXT NOT NULL);

-- An argv is its words, each ended by NUL. `extra` is JSON, where the task has more keys.
CREATE TABLE tasks (
    id INTEGER PRIMARY KEY, submission INTEGER NOT NULL, shape INTEGER NOT NULL,
    command BLOB NOT NULL, extra TEXT
);
-- Most runs have one shape, and pay nothing for this.
CREATE INDEX tasks_by_shape ON tasks (shape) WHERE shape != 0;

-- Runs of consecutive tasks, which together cover all. `turn` is that of the first, and the others
-- follow it. A span has none while it waits for other tasks.
CREATE TABLE spans (first INTEGER PRIMARY KEY, last INTEGER NOT NULL, turn INTEGER);
CREATE INDEX spans_by_turn ON spans (turn);

-- Runs of consecutive tasks, from consecutive lines, that wait for the same. `prerequisites` is
-- their `after` and `after_any` as JSON, and `unmet` counts the gate's waits that are not over.
CREATE TABLE gates (
    first INTEGER PRIMARY KEY, last INTEGER NOT NULL, line INTEGER NOT NULL,
    prerequisites TEXT NOT NULL, unmet INTEGER NOT NULL
);

-- What tasks can be waited for by: their names and the files that they write. The key `gone` is for
-- those whose lines have left the task file.
CREATE TABLE marks (key TEXT, task INTEGER, PRIMARY KEY (key, task)) WITHOUT ROWID;

-- The tasks of one mark, if several and waited for. All below `frontier` have ended, and
-- `first_bad` is the lowest that has ended in another way than done.
CREATE TABLE cohorts (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, frontier INTEGER NOT NULL, first_bad INTEGER
);
CREATE INDEX cohorts_by_frontier ON cohorts (frontier);

-- A gate waits for a cohort's tasks up to an id, or with cohort 0 for that task alone.
CREATE TABLE waits (
    gate INTEGER, cohort INTEGER, up_to INTEGER, must_succeed INTEGER NOT NULL,
    PRIMARY KEY (gate, cohort, up_to)
) WITHOUT ROWID;
CREATE INDEX waits_by_target ON waits (cohort, up_to);

-- Consecutive tasks that shepherds run, such as a job of `coaster slurm`. Listings read no body.
-- `holds` are those that a task gets when it is run again.
CREATE TABLE bundles (last INTEGER PRIMARY KEY, first INTEGER NOT NULL, holds INTEGER NOT NULL, label TEXT NOT NULL);
CREATE TABLE bundle_bodies (last INTEGER PRIMARY KEY, body BLOB NOT NULL);

-- Tasks that wait for a client's word. A span's tasks are all here, or none.
CREATE TABLE holds (task INTEGER PRIMARY KEY, bits INTEGER NOT NULL);

-- What ended an attempt that failed its task, if it did not end by itself: `time`, `memory` or `node`.
CREATE TABLE mishaps (task INTEGER PRIMARY KEY, attempt INTEGER NOT NULL, kind TEXT NOT NULL);

-- Tasks that were queued again after an attempt.
CREATE TABLE histories (
    task INTEGER PRIMARY KEY, attempts INTEGER NOT NULL, failures INTEGER NOT NULL,
    losses INTEGER NOT NULL
);

-- The latest attempt that a task began, unless its worker's tasks were very short.
CREATE TABLE starts (task INTEGER PRIMARY KEY, attempt INTEGER NOT NULL, worker INTEGER NOT NULL);

-- Times are Unix seconds. A cancelled task has an error if one that it waited for held it back.
CREATE TABLE results (
    task INTEGER PRIMARY KEY, state TEXT NOT NULL, attempts INTEGER NOT NULL, error TEXT,
    worker INTEGER, exit_code INTEGER, signal INTEGER, started REAL, ended REAL,
    cpu_seconds REAL, max_rss_bytes INTEGER, printout INTEGER, warning TEXT
);
CREATE INDEX failed_results ON results (task) WHERE state = 'failed';
CREATE INDEX warned_results ON results (task) WHERE warning NOT NULL;

-- Every attempt that is not its task's result. One has no times if nobody knows whether it started,
-- and no error if it succeeded and the user had its task run again.
CREATE TABLE earlier_attempts (
    task INTEGER, attempt INTEGER, worker INTEGER, shape INTEGER NOT NULL, error TEXT,
    exit_code INTEGER, signal INTEGER, started REAL, ended REAL, cpu_seconds REAL,
    max_rss_bytes INTEGER,
    PRIMARY KEY (task, attempt, worker)
) WITHOUT ROWID;

-- Tasks that the user cancelled. One that has no result yet gets it from the next core.
CREATE TABLE cancellations (task INTEGER PRIMARY KEY, attempts INTEGER NOT NULL);

-- Tasks with output, in the order of their ends.
CREATE TABLE printouts (id INTEGER PRIMARY KEY, task INTEGER NOT NULL);

-- Where in output.log each piece of a stream (stdout 1, stderr 2, a call's value 3) lies.
-- The checksum covers its key and its bytes.
CREATE TABLE output (
    task INTEGER, attempt INTEGER, worker INTEGER, stream INTEGER, position INTEGER,
    offset INTEGER NOT NULL, length INTEGER NOT NULL, checksum INTEGER,
    PRIMARY KEY (task, attempt, worker, stream, position)
) WITHOUT ROWID;

CREATE TABLE workers (
    id INTEGER PRIMARY KEY, site TEXT NOT NULL, pilot INTEGER, node TEXT NOT NULL,
    slots INTEGER NOT NULL, cores INTEGER NOT NULL, memory INTEGER NOT NULL, gpus INTEGER NOT NULL,
    joined REAL NOT NULL, departed REAL
);

CREATE TABLE pilots (
    id INTEGER PRIMARY KEY, site TEXT NOT NULL, first INTEGER NOT NULL, element INTEGER, job TEXT,
    nodes INTEGER NOT NULL, walltime REAL, ordered REAL NOT NULL, submitted REAL, started REAL,
    ended REAL, cores INTEGER
);
