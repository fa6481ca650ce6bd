BEGIN TRANSACTION;
CREATE TABLE runtime_leases (
	name TEXT NOT NULL, 
	process BIGINT, 
	tick DOUBLE, 
	PRIMARY KEY (name)
);
INSERT INTO "runtime_leases" VALUES('schedule:free',NULL,1600000000.0);
INSERT INTO "runtime_leases" VALUES('schedule:held',1167079968842098235,1600000000.0);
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
INSERT INTO "runtime_messages" VALUES(5944772915945527486,1,0,1,1798285610725809,'user','Hold on',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(5944772915945527486,1,1,1,1798285610731671,'assistant','Looking','[{"type":"tool_call","id":"c42","name":"find_order","arguments":"{\"number\": 42}"},{"type":"tool_call","id":"c7","name":"find_order","arguments":"{\"number\": 7}"},{"type":"reasoning","text":"Hm"},{"type":"opaque","value":{"author":"shop","blocks":[{"signature":"\u7b7e\u540d"},1,null]}}]',NULL);
INSERT INTO "runtime_messages" VALUES(5944772915945527486,1,2,1,1798285610741861,'tool','已发货 😀','[{"type":"tool_result","id":"c42","error":false}]',NULL);
INSERT INTO "runtime_messages" VALUES(5944772915945527486,1,3,1,1798285610742123,'tool','No such order.','[{"type":"tool_result","id":"c7","error":true}]',NULL);
INSERT INTO "runtime_messages" VALUES(5320760043318198503,1,0,1,1798285610780699,'user','Order 42',NULL,'{"from":"app"}');
INSERT INTO "runtime_messages" VALUES(5320760043318198503,1,1,1,1798285610788518,'assistant','Looking','[{"type":"tool_call","id":"c42","name":"find_order","arguments":"{\"number\": 42}"},{"type":"tool_call","id":"c7","name":"find_order","arguments":"{\"number\": 7}"},{"type":"reasoning","text":"Hm"},{"type":"opaque","value":{"author":"shop","blocks":[{"signature":"\u7b7e\u540d"},1,null]}}]',NULL);
INSERT INTO "runtime_messages" VALUES(5320760043318198503,1,2,1,1798285610792738,'tool','已发货 😀','[{"type":"tool_result","id":"c42","error":false}]',NULL);
INSERT INTO "runtime_messages" VALUES(5320760043318198503,1,3,1,1798285610792875,'tool','No such order.','[{"type":"tool_result","id":"c7","error":true}]',NULL);
INSERT INTO "runtime_messages" VALUES(5320760043318198503,1,4,1,1798285610797738,'assistant','Re: Order 42','[{"type":"opaque","value":{"author":"shop","blocks":[{"signature":"\u7b7e\u540d"},1,null]}}]',NULL);
INSERT INTO "runtime_messages" VALUES(7866158545298899193,1,0,1,1798285610805445,'user','Fail timeout',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(7866158545298899193,1,1,1,1798285610808131,'assistant','Half',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(7866158545298899193,1,2,2,1798285610824186,'assistant','Re: Fail timeout','[{"type":"opaque","value":{"author":"shop","blocks":[{"signature":"\u7b7e\u540d"},1,null]}}]',NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,1,0,1,1798285610826762,'user','Fail rate_limit',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,1,1,1,1798285610828928,'assistant','Half',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,2,0,1,1798285610830917,'user','Fail quota',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,2,1,1,1798285611829671,'assistant','Half',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,3,0,1,1798285611837387,'user','Fail auth',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,3,1,1,1798285612081437,'assistant','Half',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,4,0,1,1798285612088322,'user','Fail context_length',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,4,1,1,1798285612332938,'assistant','Half',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,5,0,1,1798285612344217,'user','Fail content_filter',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,5,1,1,1798285612580864,'assistant','Half',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,6,0,1,1798285612584136,'user','Fail bad_request',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,6,1,1,1798285612829639,'assistant','Half',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,7,0,1,1798285612832632,'user','Fail unavailable',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,7,1,1,1798285613080340,'assistant','Half',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,8,0,1,1798285613084196,'user','Fail timeout',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,8,1,1,1798285613329993,'assistant','Half',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,9,0,1,1798285613332614,'user','Fail incomplete',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(1174353275853080467,9,1,1,1798285613581977,'assistant','Half',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(2899448026103758828,1,0,1,1798285613588390,'user','My cat is Tom',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(2899448026103758828,1,1,1,1798285613835381,'assistant','Re: My cat is Tom','[{"type":"opaque","value":{"author":"shop","blocks":[{"signature":"\u7b7e\u540d"},1,null]}}]',NULL);
INSERT INTO "runtime_messages" VALUES(2899448026103758828,2,0,1,1798285613846110,'user','It rains',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(2899448026103758828,2,1,1,1798285614449575,'assistant','Re: It rains','[{"type":"opaque","value":{"author":"shop","blocks":[{"signature":"\u7b7e\u540d"},1,null]}}]',NULL);
INSERT INTO "runtime_messages" VALUES(2899448026103758828,3,0,1,1798285614464239,'user','It snows',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(2899448026103758828,3,1,1,1798285614643920,'assistant','Re: It snows','[{"type":"opaque","value":{"author":"shop","blocks":[{"signature":"\u7b7e\u540d"},1,null]}}]',NULL);
INSERT INTO "runtime_messages" VALUES(2899448026103758828,4,0,1,1798285614652181,'user','It hails',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(2899448026103758828,4,1,1,1798285614811931,'assistant','Re: It hails','[{"type":"opaque","value":{"author":"shop","blocks":[{"signature":"\u7b7e\u540d"},1,null]}}]',NULL);
INSERT INTO "runtime_messages" VALUES(2899448026103758828,5,0,1,1798285614816222,'user','It clears',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(2899448026103758828,5,1,1,1798285614950479,'assistant','Re: It clears','[{"type":"opaque","value":{"author":"shop","blocks":[{"signature":"\u7b7e\u540d"},1,null]}}]',NULL);
INSERT INTO "runtime_messages" VALUES(4814425591854328199,1,0,1,1798285614984156,'user','Hold on',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(4814425591854328199,1,1,1,1798285615075183,'assistant','Looking','[{"type":"tool_call","id":"c42","name":"find_order","arguments":"{\"number\": 42}"},{"type":"tool_call","id":"c7","name":"find_order","arguments":"{\"number\": 7}"},{"type":"reasoning","text":"Hm"},{"type":"opaque","value":{"author":"shop","blocks":[{"signature":"\u7b7e\u540d"},1,null]}}]',NULL);
INSERT INTO "runtime_messages" VALUES(4814425591854328199,1,2,1,1798285615083846,'tool','已发货 😀','[{"type":"tool_result","id":"c42","error":false}]',NULL);
INSERT INTO "runtime_messages" VALUES(4814425591854328199,1,3,1,1798285615084011,'tool','No such order.','[{"type":"tool_result","id":"c7","error":true}]',NULL);
INSERT INTO "runtime_messages" VALUES(4814425591854328199,2,0,1,1798285615186218,'user','Next',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(9199310768977481004,1,0,1,1798285615195915,'user','Stick',NULL,NULL);
INSERT INTO "runtime_messages" VALUES(9199310768977481004,1,1,1,1798285615285990,'assistant','','[{"type":"tool_call","id":"c1","name":"never_returns","arguments":"{}"},{"type":"opaque","value":{"author":"shop","blocks":[{"signature":"\u7b7e\u540d"},1,null]}}]',NULL);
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
INSERT INTO "runtime_processes" VALUES(1167079968842098235,1600000000.0);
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
INSERT INTO "runtime_sessions" VALUES(1174353275853080467,'acmeu1defaultfailed',1798285610826762,1798285613581977,NULL,9,9,0,0,0,0,0,0,0);
INSERT INTO "runtime_sessions" VALUES(2899448026103758828,'acmeu1defaultembedded',1798285613588390,1798285614950479,NULL,5,5,0,0,0,0,35,15,10);
INSERT INTO "runtime_sessions" VALUES(4814425591854328199,'acmeu1defaultopen',1798285614984156,1798285615186218,NULL,2,1,0,0,0,0,7,3,2);
INSERT INTO "runtime_sessions" VALUES(5320760043318198503,'acmeu1defaulttools',1798285610780699,1798285610797738,'订单 😀',1,1,0,0,0,0,14,6,4);
INSERT INTO "runtime_sessions" VALUES(5944772915945527486,'acmeu1defaultinterrupted',1798285610725809,1798285610749566,NULL,1,1,0,0,0,0,7,3,2);
INSERT INTO "runtime_sessions" VALUES(7866158545298899193,'acmeu1defaultretried',1798285610805445,1798285610824186,NULL,1,1,1,0,0,0,7,3,2);
INSERT INTO "runtime_sessions" VALUES(9199310768977481004,'acmeu1defaultin a tool',1798285615195915,1798285615195915,NULL,1,1,0,0,0,0,7,3,2);
CREATE TABLE runtime_summaries (
	session_id BIGINT NOT NULL, 
	slot VARCHAR(16) NOT NULL, 
	through INTEGER NOT NULL, 
	text TEXT NOT NULL, 
	PRIMARY KEY (session_id, slot)
);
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
INSERT INTO "runtime_turns" VALUES(1174353275853080467,1,'failed',1,2,NULL,NULL,0,NULL,NULL,0,NULL,'{"message": "Down", "kind": "rate_limit", "retryable": true}',0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(1174353275853080467,2,'failed',1,2,NULL,NULL,0,NULL,NULL,0,NULL,'{"message": "Down", "kind": "quota", "retryable": false}',0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(1174353275853080467,3,'failed',1,2,NULL,NULL,0,NULL,NULL,0,NULL,'{"message": "Down", "kind": "auth", "retryable": false}',0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(1174353275853080467,4,'failed',1,2,NULL,NULL,0,NULL,NULL,0,NULL,'{"message": "Down", "kind": "context_length", "retryable": false}',0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(1174353275853080467,5,'failed',1,2,NULL,NULL,0,NULL,NULL,1,NULL,'{"message": "Down", "kind": "content_filter", "retryable": false}',0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(1174353275853080467,6,'failed',1,2,NULL,NULL,0,NULL,NULL,1,NULL,'{"message": "Down", "kind": "bad_request", "retryable": false}',0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(1174353275853080467,7,'failed',1,2,NULL,NULL,0,NULL,NULL,0,NULL,'{"message": "Down", "kind": "unavailable", "retryable": true}',0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(1174353275853080467,8,'failed',1,2,NULL,NULL,0,NULL,NULL,0,NULL,'{"message": "Down", "kind": "timeout", "retryable": true}',0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(1174353275853080467,9,'failed',1,2,NULL,NULL,0,NULL,NULL,0,NULL,'{"message": "Down", "kind": "incomplete", "retryable": true}',0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(2899448026103758828,1,'completed',1,2,NULL,NULL,0,NULL,NULL,0,'stop',NULL,7,3,2,NULL);
INSERT INTO "runtime_turns" VALUES(2899448026103758828,2,'completed',1,2,NULL,NULL,0,NULL,NULL,0,'stop',NULL,7,3,2,NULL);
INSERT INTO "runtime_turns" VALUES(2899448026103758828,3,'completed',1,2,NULL,NULL,0,NULL,NULL,0,'stop',NULL,7,3,2,NULL);
INSERT INTO "runtime_turns" VALUES(2899448026103758828,4,'completed',1,2,NULL,NULL,0,NULL,NULL,0,'stop',NULL,7,3,2,NULL);
INSERT INTO "runtime_turns" VALUES(2899448026103758828,5,'completed',1,2,NULL,NULL,0,NULL,NULL,0,'stop',NULL,7,3,2,NULL);
INSERT INTO "runtime_turns" VALUES(4814425591854328199,1,'running',1,4,1167079968842098235,18,0,NULL,NULL,0,NULL,NULL,7,3,2,NULL);
INSERT INTO "runtime_turns" VALUES(4814425591854328199,2,'queued',1,1,1167079968842098235,19,0,'r2',X'0D7B011A2F58A341AB12500AEF25BFB3',0,NULL,NULL,0,0,0,NULL);
INSERT INTO "runtime_turns" VALUES(5320760043318198503,1,'completed',1,5,NULL,NULL,0,'r1',X'088362A42FD73D4F9356654574DEB5B8',0,'stop',NULL,14,6,4,NULL);
INSERT INTO "runtime_turns" VALUES(5944772915945527486,1,'interrupted',1,4,NULL,NULL,0,'r1',X'C60F3D049A3CE7546E588286A88B36D6',0,NULL,NULL,7,3,2,NULL);
INSERT INTO "runtime_turns" VALUES(7866158545298899193,1,'completed',2,3,NULL,NULL,0,'r1',X'364D4CC31D64F60D00A41163442302C7',0,'stop',NULL,7,3,2,NULL);
INSERT INTO "runtime_turns" VALUES(9199310768977481004,1,'running',1,2,1167079968842098235,20,0,NULL,NULL,0,NULL,NULL,7,3,2,NULL);
CREATE TABLE runtime_vector_marks (
	session_id INTEGER NOT NULL, 
	model BIGINT NOT NULL, 
	next_turn INTEGER NOT NULL, 
	state BIGINT NOT NULL, 
	PRIMARY KEY (session_id)
);
INSERT INTO "runtime_vector_marks" VALUES(2899448026103758828,6773470720897224334,5,7513164551230308340);
CREATE TABLE runtime_vectors (
	session_id BIGINT NOT NULL, 
	model BIGINT NOT NULL, 
	digest BIGINT NOT NULL, 
	vector BLOB NOT NULL, 
	PRIMARY KEY (session_id, model, digest)
);
INSERT INTO "runtime_vectors" VALUES(2899448026103758828,6773470720897224334,7623583183754055604,X'9A99193FCDCC4CBF00000000');
INSERT INTO "runtime_vectors" VALUES(2899448026103758828,6773470720897224334,8773341892281195006,X'9A99193FCDCC4CBF00000000');
INSERT INTO "runtime_vectors" VALUES(2899448026103758828,6773470720897224334,1470885696341678638,X'00000000000000000000803F');
INSERT INTO "runtime_vectors" VALUES(2899448026103758828,6773470720897224334,1493932301870751895,X'00000000000000000000803F');
INSERT INTO "runtime_vectors" VALUES(2899448026103758828,6773470720897224334,6143415514015969229,X'00000000000000000000803F');
INSERT INTO "runtime_vectors" VALUES(2899448026103758828,6773470720897224334,2018263867868938948,X'00000000000000000000803F');
INSERT INTO "runtime_vectors" VALUES(2899448026103758828,6773470720897224334,2914873676385326925,X'00000000000000000000803F');
INSERT INTO "runtime_vectors" VALUES(2899448026103758828,6773470720897224334,570537810447042581,X'00000000000000000000803F');
INSERT INTO "runtime_vectors" VALUES(2899448026103758828,6773470720897224334,6240482262709656598,X'00000000000000000000803F');
INSERT INTO "runtime_vectors" VALUES(2899448026103758828,6773470720897224334,2670215626746580909,X'00000000000000000000803F');
CREATE INDEX runtime_sessions_behind ON runtime_sessions (path, cut, latest_summary) WHERE cut > latest_summary;
CREATE UNIQUE INDEX runtime_sessions_path ON runtime_sessions (path);
CREATE INDEX runtime_turns_open ON runtime_turns (process) WHERE process IS NOT NULL;
CREATE UNIQUE INDEX runtime_turns_request ON runtime_turns (session_id, request_id) WHERE request_id IS NOT NULL;
COMMIT;
