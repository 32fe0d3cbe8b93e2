-- A ledger of format 1, as written by the release that introduced it. Never regenerate it.
PRAGMA journal_mode = WAL;
PRAGMA application_id = 1095979076;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE accounts (
        name TEXT PRIMARY KEY, spent INTEGER NOT NULL, expires_s INTEGER NOT NULL
    ) WITHOUT ROWID;
INSERT INTO "accounts" VALUES('ever:key:release=',2500000000,1797776000);
CREATE TABLE sends (
        id INTEGER PRIMARY KEY, ended_ns INTEGER NOT NULL, runtime TEXT NOT NULL, session_id TEXT,
        phase TEXT, labels TEXT NOT NULL, weights TEXT NOT NULL, outcome TEXT NOT NULL,
        unprompted INTEGER NOT NULL, reason TEXT, estimated INTEGER NOT NULL, cost INTEGER
    );
INSERT INTO "sends" VALUES(1,1790000000000000000,'acme','resumable','plan','{"team":"b\u00fasqueda"}','{"acme-large":3,"acme-small":1}','passed',0,NULL,0,2000000000);
INSERT INTO "sends" VALUES(2,1790000001000000000,'acme','resumable','implement','{}','{"acme-large":1}','died',0,'no_result',1,500000000);
INSERT INTO "sends" VALUES(3,1790000002000000000,'other','inherited',NULL,'{}','{"acme-large":1}','passed',0,'no_baseline',0,NULL);
INSERT INTO "sends" VALUES(4,1790000003000000000,'other',NULL,NULL,'{}','{"acme-large":1}','passed',1,NULL,0,250000000);
CREATE TABLE sessions (
        runtime TEXT NOT NULL, id TEXT NOT NULL, last_send INTEGER NOT NULL,
        spent INTEGER NOT NULL, total INTEGER, credit INTEGER NOT NULL,
        credit_estimated INTEGER NOT NULL, memo TEXT,
        total_at_us INTEGER NOT NULL, subtracted INTEGER NOT NULL,
        PRIMARY KEY (runtime, id)
    ) WITHOUT ROWID;
INSERT INTO "sessions" VALUES('acme','resumable',2,2500000000,2000000000,500000000,1,'{"offset":512}',1790000000000000,1);
INSERT INTO "sessions" VALUES('other','inherited',3,0,9000000000,0,0,NULL,1790000002000000,0);
CREATE INDEX accounts_by_expiry ON accounts (expires_s);
COMMIT;
