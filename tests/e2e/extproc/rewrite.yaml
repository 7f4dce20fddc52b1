# Rewrites `old-name` to a longer one.
modelRewrites: [{rules: [{matches: [{model: {value: old-name}}], targets: [{modelRewrite: the-new-name}]}]}]
