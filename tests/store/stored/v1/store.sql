BEGIN TRANSACTION;
CREATE TABLE flags (name TEXT PRIMARY KEY);
INSERT INTO "flags" VALUES('paused');
CREATE TABLE jobs (
    id TEXT PRIMARY KEY, visitor TEXT NOT NULL, task TEXT NOT NULL, prompt TEXT NOT NULL,
    pictures INTEGER NOT NULL, source TEXT, rank INTEGER NOT NULL, accepted REAL NOT NULL,
    state TEXT NOT NULL, ended REAL, message TEXT NOT NULL DEFAULT '',
    seconds REAL NOT NULL DEFAULT 0, notices TEXT NOT NULL, spec TEXT NOT NULL
);
INSERT INTO "jobs" VALUES('ca6fc542f7794697','owner','inpaint','red',4,'28209615aebaf03b580ec1fc2f159449',0,1.79852365709324097634e+09,'open',NULL,'',0.0,'[]','{"task": "inpaint", "request": {"prompts": ["red"], "model": "demo-inpaint", "base": null, "vae": null, "loras": [], "size": null, "steps": null, "guidance": null, "seed": 7, "count": 1, "text_encoder": null, "text_encoder_2": null, "image": "inputs/owner/28209615aebaf03b580ec1fc2f159449/a.png", "mask": "inputs/owner/2ad5d4358aac4f7731e0986077326224/a-mask.png", "negative_prompt": "", "strength": null, "sampler": "default", "invert": false, "grow": 0, "feather": 0, "whole": false, "context": 0.25, "outpaint": [0, 0, 0, 0], "emphasis": false}, "sources": [{"image": "inputs/owner/28209615aebaf03b580ec1fc2f159449/a.png", "mask": "inputs/owner/2ad5d4358aac4f7731e0986077326224/a-mask.png"}, {"image": "inputs/owner/28209615aebaf03b580ec1fc2f159449/b.png", "mask": "inputs/owner/2ad5d4358aac4f7731e0986077326224/b-mask.png"}], "sweeps": [{"name": "steps", "values": [2, 3]}], "loras": [[]], "lora_copies": {}, "previews": false}');
CREATE TABLE pictures (
    visitor TEXT NOT NULL, name TEXT NOT NULL, made REAL NOT NULL, bytes INTEGER NOT NULL,
    modified INTEGER NOT NULL, starred INTEGER NOT NULL, task TEXT, model TEXT,
    prompt TEXT NOT NULL, words TEXT NOT NULL, PRIMARY KEY (visitor, name)
);
INSERT INTO "pictures" VALUES('owner','a-inpaint-000-7.png',1.79852366566098046309e+09,2270,1798523665660980486,1,'inpaint','demo-inpaint','red','red a-inpaint-000-7');
CREATE TABLE results (
    job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE, picture INTEGER NOT NULL,
    name TEXT NOT NULL, seed INTEGER, saved REAL NOT NULL, PRIMARY KEY (job, picture)
);
INSERT INTO "results" VALUES('ca6fc542f7794697',0,'a-inpaint-000-7.png',7,1.79852366567005920406e+09);
CREATE INDEX jobs_by_visitor ON jobs (visitor, task, ended);
CREATE INDEX pictures_by_time ON pictures (visitor, made, name);
CREATE INDEX pictures_by_model ON pictures (visitor, model);
COMMIT;
PRAGMA user_version = 1;
