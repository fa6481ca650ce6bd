BEGIN TRANSACTION;
CREATE TABLE runtime_leases (
	name TEXT NOT NULL, 
	process BIGINT, 
	tick DOUBLE, 
	PRIMARY KEY (name)
);
CREATE TABLE runtime_messages (
	session_id BIGINT NOT NULL, 
	turn INTEGER NOT NULL, 
	seq INTEGER NOT NULL, 
	attempt INTEGER NOT NULL, 
	created_at BIGINT NOT NULL, 
	role VARCHAR(16) NOT NULL, 
	text TEXT NOT NULL, 
	parts TEXT, 
	metadata TEXT, 
	PRIMARY KEY (session_id, turn, seq)
);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,1,0,0,1798234382625592,'user','q1',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,1,1,0,1798234382625592,'assistant','a1',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,2,0,0,1798234382625592,'user','q2',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,2,1,0,1798234382625592,'assistant','a2',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,3,0,0,1798234382625592,'user','q3',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,3,1,0,1798234382625592,'assistant','a3',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,4,0,0,1798234382625592,'user','q4',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,4,1,0,1798234382625592,'assistant','a4',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,5,0,0,1798234382625592,'user','q5',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,5,1,0,1798234382625592,'assistant','a5',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,6,0,0,1798234382625592,'user','q6',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,6,1,0,1798234382625592,'assistant','a6',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,7,0,1,1798234382667860,'user','Where is 42?',NULL,'{"from":"app"}');
INSERT INTO "runtime_messages" VALUES(6406425468867031658,7,1,1,1798234382676257,'assistant','','[{"type":"tool_call","id":"c1","name":"lookup","arguments":"{\"number\": 42}"},{"type":"reasoning","text":"Hm"}]',NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,7,2,1,1798234382684874,'tool','已发货 😀','[{"type":"tool_result","id":"c1","error":false}]',NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,7,3,1,1798234382688965,'assistant','Shipped',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,8,0,1,1798234382692519,'user','Stop',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,8,1,1,1798234382701294,'assistant','so',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,9,0,1,1798234382709741,'user','Fail',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(6406425468867031658,9,1,1,1798234382723340,'assistant','half',NULL,NULL);
CREATE TABLE runtime_notices (
	id INTEGER NOT NULL, 
	process BIGINT NOT NULL, 
	path TEXT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE runtime_processes (
	id INTEGER NOT NULL, 
	beat_at DOUBLE NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE runtime_schema (
	version INTEGER NOT NULL, 
	PRIMARY KEY (version)
);
INSERT INTO "runtime_schema" VALUES(1);
CREATE TABLE runtime_sessions (
	id INTEGER NOT NULL, 
	path TEXT NOT NULL, 
	created_at BIGINT NOT NULL, 
	updated_at BIGINT NOT NULL, 
	title TEXT, 
	last_turn INTEGER NOT NULL, 
	head INTEGER NOT NULL, 
	revision INTEGER NOT NULL, 
	cut INTEGER NOT NULL, 
	summary_in_use INTEGER NOT NULL, 
	latest_summary INTEGER NOT NULL, 
	input_tokens BIGINT NOT NULL, 
	output_tokens BIGINT NOT NULL, 
	cached_tokens BIGINT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "runtime_sessions" VALUES(6406425468867031658,'acmeu1defaultchat',1798234382625592,1798234382723340,'Orders',9,9,0,4,2,4,54,2,0);
CREATE TABLE runtime_summaries (
	session_id BIGINT NOT NULL, 
	slot VARCHAR(16) NOT NULL, 
	through INTEGER NOT NULL, 
	text TEXT NOT NULL, 
	PRIMARY KEY (session_id, slot)
);
INSERT INTO "runtime_summaries" VALUES(6406425468867031658,'in_use',2,'A summary');
INSERT INTO "runtime_summaries" VALUES(6406425468867031658,'latest',4,'A summary');
CREATE TABLE runtime_turns (
	session_id BIGINT NOT NULL, 
	number INTEGER NOT NULL, 
	status VARCHAR(16) NOT NULL, 
	attempt INTEGER NOT NULL, 
	size INTEGER NOT NULL, 
	process BIGINT, 
	run BIGINT, 
	cancel_requested BOOLEAN NOT NULL, 
	request_id TEXT, 
	fingerprint BLOB, 
	refused BOOLEAN NOT NULL, 
	finish_reason TEXT, 
	failure TEXT, 
	input_tokens BIGINT NOT NULL, 
	output_tokens BIGINT NOT NULL, 
	cached_tokens BIGINT NOT NULL, 
	metadata TEXT, 
	PRIMARY KEY (session_id, number), 
	CONSTRAINT runtime_turns_owned CHECK ((status IN ('queued', 'running')) = (process IS NOT NULL))
)
 WITHOUT ROWID

;
INSERT INTO "runtime_turns" VALUES(6406425468867031658,1,'completed',0,2,NULL,NULL,0,NULL,NULL,0,NULL,NULL,0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(6406425468867031658,2,'completed',0,2,NULL,NULL,0,NULL,NULL,0,NULL,NULL,0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(6406425468867031658,3,'completed',0,2,NULL,NULL,0,NULL,NULL,0,NULL,NULL,0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(6406425468867031658,4,'completed',0,2,NULL,NULL,0,NULL,NULL,0,NULL,NULL,0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(6406425468867031658,5,'completed',0,2,NULL,NULL,0,NULL,NULL,0,NULL,NULL,0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(6406425468867031658,6,'completed',0,2,NULL,NULL,0,NULL,NULL,0,NULL,NULL,0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(6406425468867031658,7,'completed',1,4,NULL,NULL,0,'r1',X'EFCA3B08CF3358ABDB0D0868017413DC',0,'stop',NULL,54,2,0,NULL);
INSERT INTO "runtime_turns" VALUES(6406425468867031658,8,'cancelled',1,2,NULL,NULL,0,NULL,NULL,0,NULL,NULL,0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(6406425468867031658,9,'failed',1,2,NULL,NULL,0,'r2',X'F8B5DA9AECED229BADD9F01C1CB6530C',0,NULL,'{"message": "Down", "kind": "unavailable", "retryable": true}',0,0,0,NULL);
CREATE TABLE runtime_vector_marks (
	session_id INTEGER NOT NULL, 
	model BIGINT NOT NULL, 
	next_turn INTEGER NOT NULL, 
	state BIGINT NOT NULL, 
	PRIMARY KEY (session_id)
);
CREATE TABLE runtime_vectors (
	session_id BIGINT NOT NULL, 
	model BIGINT NOT NULL, 
	digest BIGINT NOT NULL, 
	vector BLOB NOT NULL, 
	PRIMARY KEY (session_id, model, digest)
);
CREATE INDEX runtime_sessions_behind ON runtime_sessions (path, cut, latest_summary) WHERE cut > latest_summary;
CREATE UNIQUE INDEX runtime_sessions_path ON runtime_sessions (path);
CREATE INDEX runtime_turns_open ON runtime_turns (process) WHERE process IS NOT NULL;
CREATE UNIQUE INDEX runtime_turns_request ON runtime_turns (session_id, request_id) WHERE request_id IS NOT NULL;
COMMIT;
