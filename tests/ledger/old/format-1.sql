-- Written by the release of format 1. tests/ledger/test_migrations.py says what it holds.
PRAGMA application_id = 1095979076;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE accounts (
        name TEXT PRIMARY KEY, spent INTEGER NOT NULL, expires_s INTEGER NOT NULL
    ) WITHOUT ROWID;
INSERT INTO "accounts" VALUES('2026-12-31:key:daily=',500000000,1798863545);
INSERT INTO "accounts" VALUES('ever:key:release=',2500000000,1806466745);
CREATE TABLE sends (
        id INTEGER PRIMARY KEY, ended_ns INTEGER NOT NULL, runtime TEXT NOT NULL, session_id TEXT,
        phase TEXT, labels TEXT NOT NULL, weights TEXT NOT NULL, outcome TEXT NOT NULL,
        unprompted INTEGER NOT NULL, reason TEXT, estimated INTEGER NOT NULL, cost INTEGER
    );
INSERT INTO "sends" VALUES(1,1798690745689555646,'acme','resumable','plan','{"team":"b\u00fasqueda"}','{"acme-large":1}','passed',0,NULL,0,2000000000);
INSERT INTO "sends" VALUES(2,1798690745691268633,'acme','resumable',NULL,'{"team":"b\u00fasqueda"}','{"acme-small":1}','cancelled',0,'no_result',0,500000000);
INSERT INTO "sends" VALUES(3,1798690745691574978,'other','inherited',NULL,'{}','{"unknown":1}','passed',0,'no_baseline',0,NULL);
INSERT INTO "sends" VALUES(4,1798690745691755487,'other','plan',NULL,'{}','{"unknown":1}','passed',0,NULL,0,250000000);
CREATE TABLE sessions (
        runtime TEXT NOT NULL, id TEXT NOT NULL, last_send INTEGER NOT NULL,
        spent INTEGER NOT NULL, total INTEGER, credit INTEGER NOT NULL,
        credit_estimated INTEGER NOT NULL, memo TEXT,
        total_at_us INTEGER NOT NULL, subtracted INTEGER NOT NULL,
        PRIMARY KEY (runtime, id)
    ) WITHOUT ROWID;
INSERT INTO "sessions" VALUES('acme','resumable',2,2500000000,2000000000,500000000,0,NULL,1798690745689642,1);
INSERT INTO "sessions" VALUES('other','inherited',3,0,9000000000,0,0,NULL,1798690745691601,0);
INSERT INTO "sessions" VALUES('other','plan',4,250000000,0,250000000,0,NULL,0,0);
CREATE INDEX accounts_by_expiry ON accounts (expires_s);
COMMIT;
