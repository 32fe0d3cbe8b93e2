-- Written by the release of format 2. tests/ledger/test_migrations.py says what it holds.
PRAGMA application_id = 1095979076;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE accounts (
        name TEXT PRIMARY KEY, spent INTEGER NOT NULL, expires_s INTEGER NOT NULL
    ) WITHOUT ROWID;
INSERT INTO "accounts" VALUES('2026-12-31:key:daily=',500000000,1798863546);
INSERT INTO "accounts" VALUES('ever:key:release=',14500000000,1806466747);
CREATE TABLE charges (
        key TEXT NOT NULL UNIQUE, send_id TEXT NOT NULL, at_ns INTEGER NOT NULL,
        model TEXT, agent TEXT, cost INTEGER,
        input INTEGER, output INTEGER, cache_read INTEGER, cache_write INTEGER,
        cache_write_1h INTEGER, web_searches INTEGER, rest TEXT NOT NULL
    );
INSERT INTO "charges" VALUES('dd971934b0d5da34db610488/3','dd971934b0d5da34db610488',1798690746337456149,'acme-small',NULL,500000000,NULL,NULL,NULL,NULL,NULL,NULL,'[3,1798690746337456149,"billed",null,1,1,0]');
INSERT INTO "charges" VALUES('311075026ec19db09c5076a7/2','311075026ec19db09c5076a7',1798690746339782868,NULL,NULL,250000000,NULL,NULL,NULL,NULL,NULL,NULL,'[2,1798690746339782868,"billed",null,1,1,0]');
INSERT INTO "charges" VALUES('claude/5f0c9e6b-7f3a-4d10-8a55-3f0c9e6b2d41/msg_01AAAAAAAAAAAAAAAAAAAAAA/req_1','watch-12cedf5b156d7db9c7ecf666',1796119201000000000,'claude-haiku-4-5',NULL,25000000,110000,1000,100000,0,0,0,'[4,1796119201000000000,"estimated",null,1,1,0]');
INSERT INTO "charges" VALUES('claude/5f0c9e6b-7f3a-4d10-8a55-3f0c9e6b2d41/gateway-7/req_2','watch-12cedf5b156d7db9c7ecf666',1796119202000000000,'claude-haiku-4-5',NULL,35000000,120000,1000,100000,0,0,0,'[5,1796119202000000000,"estimated",null,1,1,0]');
INSERT INTO "charges" VALUES('4c9342e2e28d62c26fba4ca2/2','4c9342e2e28d62c26fba4ca2',1798690747212072310,NULL,NULL,4000000000,NULL,NULL,NULL,NULL,NULL,NULL,'[2,1798690747212072310,"billed",null,1,1,0]');
INSERT INTO "charges" VALUES('158feddcab53df2b645bdd01/2','158feddcab53df2b645bdd01',1798690747290084352,NULL,NULL,1000000000,NULL,NULL,NULL,NULL,NULL,NULL,'[2,1798690747290084352,"billed",null,1,1,0]');
CREATE TABLE details (
        id INTEGER PRIMARY KEY, send_id TEXT, billing TEXT, provider TEXT, parts TEXT NOT NULL
    );
INSERT INTO "details" VALUES(1,'15038f8e618050844dda900f',NULL,NULL,'[[0,"acme-large",null,2000000000,0,0,0,0]]');
INSERT INTO "details" VALUES(2,'dd971934b0d5da34db610488',NULL,NULL,'[[0,"acme-small","main",500000000,0,0,0,0]]');
INSERT INTO "details" VALUES(3,'7cf60d38a73a2268ff184ad0',NULL,NULL,'[[0,"unknown",null,0,0,0,0,0]]');
INSERT INTO "details" VALUES(4,'311075026ec19db09c5076a7','subscription',NULL,'[[0,"unknown","main",250000000,0,0,0,0]]');
INSERT INTO "details" VALUES(5,'watch-12cedf5b156d7db9c7ecf666',NULL,'anthropic','[[0,"claude-haiku-4-5","main",60000000,30000,200000,0,2000]]');
INSERT INTO "details" VALUES(6,'4c9342e2e28d62c26fba4ca2',NULL,NULL,'[[0,"unknown","main",4000000000,0,0,0,0]]');
CREATE TABLE journal (
        send_id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL, pending INTEGER NOT NULL,
        adopted INTEGER NOT NULL, row_id INTEGER, written_s INTEGER NOT NULL, kept TEXT NOT NULL
    );
INSERT INTO "journal" VALUES('15038f8e618050844dda900f','c6bb2ffa265009ab',0,0,1,1798690746,'["c6bb2ffa265009ab",false,false,0,null,"",[],null,[[2000000000,2000000000,0,false,null,1798690746331982,true],2000000000,false,false,false]]');
INSERT INTO "journal" VALUES('dd971934b0d5da34db610488','c6bb2ffa265009ab',0,0,2,1798690746,'["c6bb2ffa265009ab",false,false,0,null,"",[],null,[[2500000000,2000000000,500000000,false,null,1798690746331982,true],500000000,false,false,false]]');
INSERT INTO "journal" VALUES('7cf60d38a73a2268ff184ad0','c6bb2ffa265009ab',0,0,3,1798690746,'["c6bb2ffa265009ab",false,false,0,null,"",[],null,[[0,9000000000,0,false,null,1798690746338949,false],null,true,false,false]]');
INSERT INTO "journal" VALUES('311075026ec19db09c5076a7','c6bb2ffa265009ab',0,0,4,1798690746,'["c6bb2ffa265009ab",false,false,0,null,"",[],null,[[250000000,0,250000000,false,null,0,false],250000000,false,false,false]]');
INSERT INTO "journal" VALUES('watch-12cedf5b156d7db9c7ecf666','89db939a885b00d8',0,0,5,1798690746,'["89db939a885b00d8",false,false,0,null,"",[],null,[[60000000,0,0,false,null,0,false],60000000,false,false,false]]');
INSERT INTO "journal" VALUES('4c9342e2e28d62c26fba4ca2','0ffca7a9a74fb66a',1,0,6,1798690747,'["0ffca7a9a74fb66a",true,false,0,[1798690747211871711,"acme","unexported",null,[],{"unknown":1},"passed",false,null,false,4000000000,"4c9342e2e28d62c26fba4ca2",null,null,[[0,"unknown","main",4000000000,0,0,0,0]]],"{\"started\":{\"id\":\"4c9342e2e28d62c26fba4ca2\",\"runtime\":\"acme\",\"started_ns\":1798690747211338128},\"facts\":[[1,\"About\",{\"session_id\":\"unexported\"}],[3,\"Ended\",{\"outcome\":\"passed\",\"at_ns\":1798690747211871711}]]}",[["ever:key:release=",7776000,0,false,null,null,false]],null,[[4000000000,0,4000000000,false,null,0,false],4000000000,false,false,false]]');
INSERT INTO "journal" VALUES('158feddcab53df2b645bdd01','0ffca7a9a74fb66a',1,0,NULL,1798690747,'["0ffca7a9a74fb66a",true,false,1798690747223881909,[1798690747290218582,"acme","killed",null,[],{"unknown":1},"died",false,"no_result",false,8000000000,"158feddcab53df2b645bdd01",null,null,[[134230,"unknown","main",1000000000,0,0,0,0],[0,"unknown",null,7000000000,0,0,0,0]]],"{\"started\":{\"id\":\"158feddcab53df2b645bdd01\",\"runtime\":\"acme\",\"started_ns\":1798690747223881909},\"facts\":[[1,\"About\",{\"session_id\":\"killed\"}],[3,\"Total\",{\"amount\":8000000000}]]}",[["ever:key:release=",7776000,0,false,null,null,false]],null,null]');
CREATE TABLE marks (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "marks" VALUES('retention_days',400);
INSERT INTO "marks" VALUES('touched',1);
CREATE TABLE places (
        folder TEXT NOT NULL, name TEXT NOT NULL, place TEXT NOT NULL, PRIMARY KEY (folder, name)
    ) WITHOUT ROWID;
INSERT INTO "places" VALUES('443577ad0171c4f65cbd58dc','','1798690746563352654');
INSERT INTO "places" VALUES('55c06b999c512916d961ead2','','1798690746562015736');
INSERT INTO "places" VALUES('55c06b999c512916d961ead2','5f0c9e6b-7f3a-4d10-8a55-3f0c9e6b2d41','[1764130746000000000, 1796119201000000000, ["be46417cb08a51ab"]]');
INSERT INTO "places" VALUES('561c86b662a50b0c4d5a787e','','1798690746563520613');
INSERT INTO "places" VALUES('fb0c8cede85f872082c0a3d6','','1798690746563012228');
CREATE TABLE sends (
        id INTEGER PRIMARY KEY, ended_ns INTEGER NOT NULL, runtime TEXT NOT NULL, session_id TEXT,
        phase TEXT, labels TEXT NOT NULL, weights TEXT NOT NULL, outcome TEXT NOT NULL,
        unprompted INTEGER NOT NULL, reason TEXT, estimated INTEGER NOT NULL, cost INTEGER
    );
INSERT INTO "sends" VALUES(1,1798690746331758327,'acme','resumable','plan','{"team":"b\u00fasqueda"}','{"acme-large":1}','passed',0,NULL,0,2000000000);
INSERT INTO "sends" VALUES(2,1798690746337339606,'acme','resumable',NULL,'{"team":"b\u00fasqueda"}','{"acme-small":1}','cancelled',0,'no_result',0,500000000);
INSERT INTO "sends" VALUES(3,1798690746338828439,'other','inherited',NULL,'{}','{"unknown":1}','passed',0,'no_baseline',0,NULL);
INSERT INTO "sends" VALUES(4,1798690746339705103,'other','plan',NULL,'{}','{"unknown":1}','passed',0,NULL,0,250000000);
INSERT INTO "sends" VALUES(5,1796119202000000000,'claude','5f0c9e6b-7f3a-4d10-8a55-3f0c9e6b2d41',NULL,'{}','{"claude-haiku-4-5":1}','passed',0,NULL,1,60000000);
INSERT INTO "sends" VALUES(6,1798690747211871711,'acme','unexported',NULL,'{}','{"unknown":1}','passed',0,NULL,0,4000000000);
CREATE TABLE sessions (
        runtime TEXT NOT NULL, id TEXT NOT NULL, last_send INTEGER NOT NULL,
        spent INTEGER NOT NULL, total INTEGER, credit INTEGER NOT NULL,
        credit_estimated INTEGER NOT NULL, memo TEXT,
        total_at_us INTEGER NOT NULL, subtracted INTEGER NOT NULL,
        PRIMARY KEY (runtime, id)
    ) WITHOUT ROWID;
INSERT INTO "sessions" VALUES('acme','resumable',2,2500000000,2000000000,500000000,0,NULL,1798690746331982,1);
INSERT INTO "sessions" VALUES('acme','unexported',6,4000000000,0,4000000000,0,NULL,0,0);
INSERT INTO "sessions" VALUES('claude','5f0c9e6b-7f3a-4d10-8a55-3f0c9e6b2d41',5,60000000,0,0,0,NULL,0,0);
INSERT INTO "sessions" VALUES('other','inherited',3,0,9000000000,0,0,NULL,1798690746338949,0);
INSERT INTO "sessions" VALUES('other','plan',4,250000000,0,250000000,0,NULL,0,0);
CREATE INDEX accounts_by_expiry ON accounts (expires_s);
CREATE INDEX journal_pending ON journal (owner) WHERE pending;
CREATE INDEX journal_by_row ON journal (row_id) WHERE NOT pending AND NOT adopted;
CREATE INDEX journal_by_age ON journal (written_s)
        WHERE NOT pending AND (adopted OR row_id IS NULL);
CREATE INDEX charges_by_send ON charges (send_id);
CREATE INDEX charges_by_time ON charges (at_ns);
COMMIT;
